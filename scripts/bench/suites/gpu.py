"""float32 GEMM on this machine's GPU, by OpenCL's events, beside ACL's own kernels at their best tile.

B is constant and packed beforehand on both sides. So is A, for `reshaped`.
"""

import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any

import acl_tvm as acl
from acl_tvm.errors import Error
from acl_tvm.program import Program
from acl_tvm.schedules.registry import Request
from acl_tvm.spec import Array
from acl_tvm.targets.local_gpu import identify, local_device
from bench import cases
from bench.gpu_peers import SAMPLES, AclKernel, Shape, clblast
from bench.suites import Options, Row

KINDS = ("native", "reshaped", "reshaped_only_rhs")
LIKE_NAMED = [
    (1024, 1024, 1024),
    (512, 512, 512),
    (509, 501, 512),
    (67, 53, 101),
    (3136, 64, 576),
    (128, 1536, 384),
]
# The layers that have weights, as M, N and K at batch 1. MiniLM has 128 tokens.
NETWORKS = {
    "MobileNetV2": "12544x32x27 12544x16x32 12544x96x16 3136x24x96 3136x144x24 3136x24x144 784x32x144 784x192x32 "
    "784x32x192 196x64x192 196x384x64 196x64x384 196x96x384 196x576x96 196x96x576 49x160x576 49x960x160 "
    "49x160x960 49x320x960 49x1280x320 1x1000x1280",
    "ResNet-18": "12544x64x147 3136x64x576 784x128x576 784x128x1152 784x128x64 196x256x1152 196x256x2304 "
    "196x256x128 49x512x2304 49x512x4608 49x512x256 1x1000x512",
    "MiniLM": "128x384x384 128x1536x384 128x384x1536",
}
TILES = [
    (1, 2, 16),
    (1, 4, 16),
    (2, 2, 4),
    (2, 2, 16),
    (2, 4, 8),
    (2, 4, 16),
    (4, 4, 4),
    (4, 4, 8),
    (4, 4, 16),
    (4, 8, 4),
    (8, 4, 4),
    (8, 8, 4),
]
GROUPS = [(32, 4), (16, 4), (16, 16), (8, 8), (8, 4), (4, 16), (2, 16), (32, 1)]
FINALISTS = 4
CALLS = 100


def run(options: Options) -> Iterator[Row]:
    import pyopencl as cl

    if not local_device().type & cl.device_type.GPU:
        raise Error(f"{local_device().name} is no GPU, and its times would say nothing about one")
    instrument = f"GPU {local_device().name.strip()}"
    for kind, shape in itertools.product(KINDS, LIKE_NAMED):
        if options.wants(group := f"OpenCL {kind}", case := _name(shape)):
            yield _like_named(group, case, instrument, kind, shape)
    group = "OpenCL default"
    layers = [(name, _shape(text)) for name, texts in NETWORKS.items() for text in texts.split()]
    for network, shape in layers:
        if options.wants(group, case := f"{network} {_name(shape)}"):
            yield from _default(group, case, instrument, shape)


def _like_named(group: str, case: str, instrument: str, kind: str, shape: Shape) -> Row:
    """Ours gets only the few settings that suit ACL best."""
    a, b = _operands(shape)
    ranked = _ranked([kind], shape, a, b)
    programs = [_build(a, b, str(Request(kind, kernel.knobs))) for _, kernel in ranked[:FINALISTS]]
    ours = min(program.profile(a, samples=SAMPLES)[-1][1] for program in programs)
    problem = next(filter(None, (cases.difference(program(a), a @ b) for program in programs)), None)
    return Row(group, case, instrument, "ACL", ours, ranked[0][0], "s", floor=1.0, problem=problem)


def _default(group: str, case: str, instrument: str, shape: Shape) -> Iterator[Row]:
    a, b = _operands(shape)
    program = _build(a, b, None)
    ours = sum(seconds for _, seconds in program.profile(a, samples=SAMPLES))
    theirs, problem = _ranked(KINDS, shape, a, b)[0][0], cases.difference(program(a), a @ b)
    yield Row(group, case, instrument, "ACL", ours, theirs, "s", goal=2.0, problem=problem)
    # CLBlast gives the event of its last kernel alone, so both sides are timed over many calls.
    (theirs, result), ours = clblast(a, b, CALLS), min(program.runner.time([a], CALLS, 3))
    yield Row(
        group,
        case,
        f"{instrument}, repeated calls",
        "CLBlast",
        ours,
        theirs,
        "s",
        problem=cases.difference(result, a @ b),
    )


def _ranked(kinds: Sequence[str], shape: Shape, a: Array, b: Array) -> list[tuple[float, AclKernel]]:
    """Time ACL's kernels in every setting, fastest first, and check the fastest one's result."""
    kernels = [AclKernel(kind, knobs, shape) for kind in kinds for knobs in _settings(kind, shape)]
    _compile_ahead({kernel.code() for kernel in kernels})
    ranked = sorted(((kernel.run(a, b)[0], kernel) for kernel in kernels), key=lambda pair: pair[0])[:FINALISTS]
    for _ in range(2):  # the best of many is lucky, and the best of few has not been disturbed
        ranked = [(kernel.run(a, b)[0], kernel) for _, kernel in ranked]
    ranked.sort(key=lambda pair: pair[0])
    if problem := cases.difference(ranked[0][1].run(a, b)[1], a @ b):
        raise Error(f"ACL's {ranked[0][1]} is {problem}")
    return ranked


def _settings(kind: str, shape: Shape) -> Iterator[dict[str, Any]]:
    (m, n, k), gpu = shape, identify(local_device())[1]
    for (m0, n0, k0), (gx, gy) in itertools.product(TILES, GROUPS):
        tile = {"m0": m0, "n0": n0, "k0": k0, "gx": gx, "gy": gy}
        if m0 > m or n0 > n or gx * gy > gpu.max_work_group or (kind == "reshaped" and m0 == 1):
            continue
        if kind == "native":
            yield tile
            continue
        lhs = {"v0": 4, "interleave_lhs": True} if kind == "reshaped" else {}
        for transpose, image in itertools.product((False, True), repeat=2):
            h0 = 2 if image else 16
            if not image or ((k0 if transpose else n0) % 4 == 0 and (k + k0) * n0 * h0 <= 4 * gpu.max_image[0]):
                yield tile | lhs | {"h0": h0, "interleave": True, "transpose": transpose, "image": image}


_compiled: set[int] = set()


def _compile_ahead(codes: set[str]) -> None:
    """Fill the cache of binaries on all cores: ACL's kernels come in one large file."""
    if fresh := [code for code in codes if hash(code) not in _compiled]:
        _compiled.update(map(hash, fresh))
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.map(_compile, fresh)


def _compile(code: str) -> None:
    from acl_tvm.runners.opencl_device import open_device

    open_device().program(code)


def _operands(shape: Shape) -> tuple[Array, Array]:
    return cases.draw(shape[0], shape[2]), cases.draw(shape[2], shape[1], seed=1)


def _build(a: Array, b: Array, schedule: str | None) -> Program:
    return acl.build(acl.gemm, acl.Spec(a.shape), b, target="opencl", schedule=schedule)


def _shape(text: str) -> Shape:
    m, n, k = map(int, text.split("x"))
    return m, n, k


def _name(shape: Shape) -> str:
    return f"gemm {'x'.join(map(str, shape))}"
