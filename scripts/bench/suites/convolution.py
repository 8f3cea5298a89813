"""Convolutions on the model, against ACL. Shapes are the image's side, channels, kernel size and stride."""

from collections.abc import Iterator

from bench import model
from bench.cases import conv2d, depthwise
from bench.suites import Options, Row

FIRST = [(224, 3, 16, 3, 2), (32, 3, 16, 3, 1), (96, 1, 8, 3, 2), (28, 1, 6, 5, 1), (64, 4, 16, 3, 1)]
STEMS = [(224, 3, 32, 3, 2), (224, 3, 64, 7, 2)]  # of MobileNetV2 and ResNet-18
WIDE = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (7, 512, 512, 3, 1), (16, 32, 32, 3, 1)]
STRIDED = [(56, 64, 128, 3, 2), (16, 32, 64, 3, 2)]
DEPTHWISE = [
    *((112, 32, 3, 1), (112, 96, 3, 2), (56, 144, 3, 1), (28, 192, 3, 2)),
    *((14, 384, 3, 1), (7, 960, 3, 1), (14, 240, 5, 1), (28, 96, 5, 2)),
]


def run(options: Options) -> Iterator[Row]:
    first = FIRST + options.drawn(
        "first",
        lambda r: (r.randint(24, 128), r.randint(1, 4), r.randint(4, 16), r.choice([3, 3, 5]), r.randint(1, 2)),
    )
    wide = WIDE + STRIDED
    wide += options.drawn("3x3", lambda r: (r.randint(7, 40), r.randint(32, 128), r.randint(32, 128), 3, 1))
    for dtype, kind, goal, shapes in (
        ("float32", "first layers", 2.0, first),
        ("float32", "wide first layers", 1.0, STEMS),
        ("float32", "3x3, 32 channels and up", 1.1, wide),
        ("int8", "first layers", 2.0, first),
        ("int8", "wide first layers", 1.0, STEMS),
        ("int8", "3x3, 32 channels and up", 1.1, wide),
    ):
        yield from model.compare(f"conv2d {dtype}, {kind}", goal, [conv2d(*x, dtype) for x in shapes], options)
    narrow = DEPTHWISE + options.drawn(
        "depthwise", lambda r: (r.randint(7, 60), r.randint(8, 300), r.choice([3, 3, 5]), r.randint(1, 2))
    )
    for dtype, goal in ("float32", 1.3), ("int8", 2.0):
        yield from model.compare(f"depthwise {dtype}", goal, [depthwise(*x, dtype) for x in narrow], options)
