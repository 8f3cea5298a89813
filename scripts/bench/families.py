"""A job of every operator family, in each data type that it takes."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from acl_tvm.cli import job
from acl_tvm.cli.arguments import parse
from acl_tvm.harness import Case
from acl_tvm.spec import DTYPES
from bench.suites import Options

# Jobs as the command line takes them. {t} is the type; {out} is what a quantized result needs.
FAMILIES = {
    "product": "gemm {pixels}x{c}:{t} const:{c}x{n}:{t} {out}",
    "convolution": "conv2d {image}:{t} const:{n}x3x3x{c}:{t} padding=1 {out}",
    "depthwise": "depthwise_conv2d {image}:{t} const:3x3x{c}:{t} padding=1 {out}",
    "transposed convolution": "conv2d_transpose {image}:{t} const:{n}x2x2x{c}:{t} stride=2 {out}",
    "pooling": "pool2d {image}:{t} kind=max size=3 stride=2",
    "resizing": "resize {image}:{t} size={n}",
    "elementwise": "maximum {image}:{t} {image}:{t} {out}",
    "activation": "sigmoid {image}:{t} {out}",
    "comparison": "equal {image}:{t} {image}:{t}",
    "conversion": "cast {image}:{t} dtype=int16",
    "reduction": "max {pixels}x{c}:{t} axis=1",
    "ranking": "top_k {pixels}x{c}:{t} k=3",
    "softmax": "softmax {pixels}x{c}:{t} {out}",
    "normalization": "layer_normalization {pixels}x{c}:{t} {out}",
    "movement": "transpose {pixels}x{c}:{t}",
    "recurrent": "rnn {side}x{c}:{t} const:{n}x{c}:{t} const:{n}x{n}:{t} const:{n}:{t} {side}x{n}:{t}",
    "detection": "bounding_box_transform {pixels}x4:{t} {pixels}x8:{t} image_size=224",
    "Fourier": "fft {side}x{c}x2:{t}",
}
TYPES = [*DTYPES, "int8:0.02:-3", "uint8:0.02:125"]
LAYER = 28, 32, 64  # a side and two numbers of channels, as in MobileNetV2


class Member(NamedTuple):
    family: str
    name: str
    words: list[str]
    case: Case


def members(group: str, options: Options, drawn: bool = True) -> Iterator[Member]:
    def draw(r: random.Random) -> tuple[int, int, int]:
        return r.randint(7, 40), r.randint(8, 96), r.randint(8, 96)

    command = parse(["run"])
    for family, template in FAMILIES.items():
        for dtype in TYPES:
            for side, c, n in [LAYER, *options.drawn(f"{family} {dtype}", draw) * drawn]:
                sizes = {"side": side, "c": c, "n": n, "pixels": side**2, "image": f"1x{side}x{side}x{c}"}
                words = template.format(t=dtype, out="out_scale=0.1" * (":" in dtype), **sizes).split()
                if options.wants(group, name := f"{family}: {' '.join(words)}"):
                    case = job.case_of(words, command)
                    if job.offers(case, command):
                        yield Member(family, name, words, case)
