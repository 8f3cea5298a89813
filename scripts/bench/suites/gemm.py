"""Matrix products on the model, against ACL. Shapes are M, N, K."""

from collections.abc import Iterator

from bench import model
from bench.cases import conv2d, gemm
from bench.suites import Options, Row

LARGE = [(256, 256, 256), (512, 512, 512), (128, 1536, 384)]
RAGGED = [(67, 53, 101), (32, 30000, 9), (1, 1000, 1280), (3136, 24, 96), (500, 3, 300)]
TINY = [(4, 4, 4), (8, 8, 8), (16, 16, 16)]
# MobileNetV2's 1x1 layers: the image's side, then the input and output channels.
POINTWISE = [
    *((112, 32, 16), (112, 16, 96), (56, 96, 24), (56, 24, 144), (28, 144, 32), (28, 32, 192)),
    *((14, 64, 384), (14, 384, 96), (14, 576, 96), (7, 160, 960), (7, 960, 160), (7, 320, 1280)),
]


def run(options: Options) -> Iterator[Row]:
    large = LARGE + options.drawn(
        "large", lambda r: (r.randint(256, 420), r.randint(256, 420), r.randint(256, 420))
    )
    ragged: list[tuple[int, ...]] = [*RAGGED]
    ragged += options.drawn(
        "ragged", lambda r: (r.randrange(17, 130, 2), r.randrange(17, 130, 2), r.randint(9, 200))
    )
    ragged += options.drawn(
        "skinny", lambda r: (*r.sample([r.randint(1, 12), r.randint(20, 100), r.randint(500, 5000)], 3),)
    )
    tiny = TINY + options.drawn("tiny", lambda r: (r.randint(4, 16), r.randint(4, 16), r.randint(4, 16)))
    for dtype, kind, goal, shapes in (
        ("float32", "large", 1.0, large),
        ("float32", "ragged and skinny", 1.25, ragged),
        ("float32", "tiny", 4.0, tiny),
        ("int8", "large", 1.0, large),
        ("int8", "ragged and skinny", 1.0, ragged),
        ("int8", "tiny", 4.0, tiny),
        ("float16", "large", 1.0, large),
        ("float16", "ragged and skinny", 1.0, ragged),
    ):
        yield from model.compare(
            f"GEMM {dtype}, {kind}", goal, [gemm(m, n, k, dtype) for m, n, k in shapes], options
        )
    layers = POINTWISE + options.drawn(
        "1x1", lambda r: (r.randint(7, 40), 8 * r.randint(2, 40), 8 * r.randint(2, 40))
    )
    for dtype, goal in ("int8", 1.4), ("float32", 1.0):
        yield from model.compare(
            f"1x1 layers, {dtype}", goal, [conv2d(*x, 1, dtype=dtype) for x in layers], options
        )
