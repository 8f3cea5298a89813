"""The operators that map, reduce and move arrays."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from acl_tvm.spec import Array
from bench.cases import draw
from bench.operators.pairs import Pair, alike, image_of, imaged, indices, numpy, onnx, ours


def elementwise(n: int) -> Iterator[Pair]:
    a, b, c = draw(n, n), draw(n, n, seed=1), draw(n)
    positive = abs(a) + 0.5
    bytes_ = draw(n, n, dtype="uint8")
    others = draw(n, n, dtype="uint8", seed=1)
    mask = a > b
    for op in "add subtract multiply divide minimum maximum".split():
        yield alike(op, getattr(np, op), a, b)
    for op in "equal not_equal less less_equal greater greater_equal".split():
        yield alike(op, getattr(np, op), a, b)
    for op in "abs negative square sign floor ceil trunc round exp sin cos tanh isnan".split():
        yield alike(op, getattr(np, op), a)
    for op in "log sqrt reciprocal".split():
        yield alike(op, getattr(np, op), positive)
    for op in "and or xor".split():
        yield alike(f"bitwise_{op}", getattr(np, f"bitwise_{op}"), bytes_, others)
        yield alike(f"logical_{op}", getattr(np, f"logical_{op}"), mask, a > 0)
    yield alike("bitwise_not", np.bitwise_not, bytes_)
    yield alike("logical_not", np.logical_not, mask)
    yield alike("power", np.power, positive, b)
    yield alike("floor_divide", np.floor_divide, a, positive)
    yield alike("rsqrt", lambda x: 1 / np.sqrt(x), positive)
    yield alike("squared_difference", lambda a, b: np.square(a - b), a, b)
    yield alike("select", np.where, mask, a, b)
    yield alike("clip", lambda x: x.clip(0, 0.5), a, low=0, high=0.5)
    yield alike("add_mul_add", lambda a, b, scale, shift: (a + b) * scale + shift, a, b, c, c)
    yield alike("cast", lambda x: x.astype("float32"), bytes_, dtype="float32")
    yield alike("cast", lambda x: x.astype("float16"), a, dtype="float16")
    yield ours("range", start=n * n, dtype="float32"), numpy(lambda: np.arange(n * n, dtype="float32"))
    for op in "relu sigmoid erf".split():
        yield ours(op, a), onnx(op.title(), a)
    for kind, op in {"gelu": "Gelu", "hard_swish": "HardSwish", "elu": "Elu"}.items():
        yield ours("activation", a, kind=kind, note=kind), onnx(op, a)
    yield ours("prelu", a, fixed=(c,)), onnx("PRelu", a, c)
    steps, scale, sums = draw(n, n, dtype="int8"), np.float32(1 / 128), indices(20000, n, n).astype("int32")
    yield ours("quantize", a, scale=scale), onnx("QuantizeLinear", a, scale, np.int8(0))
    yield ours("dequantize", steps), onnx("DequantizeLinear", steps.values, scale)
    yield alike(
        "output_stage", lambda x: np.rint(x * scale).clip(-128, 127).astype("int8"), sums, multiplier=scale
    )
    yield alike("offset_contribution", lambda x, each: x - 3 * each, sums, sums[0], depth=9, lhs_zero_point=3)


def reducing(n: int) -> Iterator[Pair]:
    x, targets = draw(n, n), indices(n, n)
    for op in "sum mean max min argmax argmin".split():
        for axis in (0, 1):
            yield alike(op, partial(getattr(np, op), axis=axis), x, axis=axis, note=f"axis {axis}")
    yield alike("prod", partial(np.prod, axis=1), 1 + x / n, axis=1)
    yield ours("sum_of_squares", x, axis=1), onnx("ReduceSumSquare", x, np.array([1]))
    yield ours("top_k", x, k=5), onnx("TopK", x, np.array([5]), outputs=2)
    yield ours("top_k", x, k=n // 2, note="half"), onnx("TopK", x, np.array([n // 2]), outputs=2)
    yield alike("in_top_k", lambda x, at: (x > x[np.arange(n), at, None]).sum(1) < 5, x, targets, k=5)


def moving(n: int) -> Iterator[Pair]:
    x, image, rows = draw(n, n), image_of(n), indices(n, n)
    side, channels = image.shape[2:]
    yield alike("reshape", np.copy, image, shape=-1)
    yield alike("expand_dims", np.copy, image, axis=0)
    for op in "flatten squeeze copy".split():
        yield alike(op, np.copy, image)
    yield ours("fill", shape=(n, n), value=1), numpy(np.ones, (n, n), "float32")
    yield alike("broadcast_to", lambda x: np.broadcast_to(x, (n, n)).copy(), x[0], shape=(n, n))
    for each in x, draw(n, n, dtype="uint8"):
        yield alike("transpose", lambda x: x.T.copy(), each)
        yield alike("reverse", lambda x: x[:, ::-1].copy(), each, axis=1)
    for each in image, image_of(4 * n, 3):
        yield ours("transpose", each, axes=(0, 3, 1, 2)), onnx("Transpose", each, perm=(0, 3, 1, 2))
    yield alike("slice", lambda x: x[1:, 1:-1].copy(), x, starts=(1, 1), ends=(None, -1))
    yield alike("slice", lambda x: x[:, ::2].copy(), x, starts=0, ends=None, steps=2, axes=1, note="strided")
    yield alike("split", lambda x: [part.copy() for part in np.split(x, 4, 1)], x, sections=4, axis=1)
    yield alike("unstack", lambda x: [part.copy() for part in x], x.reshape(4, -1))
    yield alike("concatenate", lambda *xs: np.concatenate(xs, -1), image, image, axis=-1)
    yield alike("stack", lambda *xs: np.stack(xs), x, x)
    yield alike("stack", lambda *xs: np.stack(xs, -1), x, x, axis=-1, note="last")
    yield alike("tile", lambda x: np.tile(x, (2, 2)), x[: n // 2, : n // 2].copy(), reps=(2, 2))
    for mode in "constant", "reflect":
        yield alike("pad", partial(np.pad, pad_width=2, mode=mode), x, pad_width=2, mode=mode, note=mode)
    for axis in 0, 1:
        yield alike("gather", partial(np.take, axis=axis), x, rows, axis=axis, note=f"axis {axis}")
    cells, pairs = indices(n, n, n), indices(n, n * n // 8, 2)
    yield ours("gather_elements", x, cells, axis=1), onnx("GatherElements", x, cells, axis=1, live=2)
    yield ours("gather_nd", x, pairs), onnx("GatherND", x, pairs, live=2)
    yield ours("scatter", x, rows[:, None], x), onnx("ScatterND", x, rows[:, None], x, live=3)
    yield ours("scatter_elements", x, cells, x, axis=1), onnx("ScatterElements", x, cells, x, axis=1, live=3)
    first = np.moveaxis(image, -1, 1).copy()
    for op, node in {"space_to_depth": "SpaceToDepth", "depth_to_space": "DepthToSpace"}.items():
        yield ours(op, image, block=2), imaged(node, image, blocksize=2)
        yield ours(op, first, block=2, layout="NCHW", note="NCHW"), onnx(node, first, blocksize=2)

    def turned(shape: tuple[int, ...], *axes: int) -> Callable[[Array], Array]:
        return lambda x: x.reshape(shape).transpose(axes).copy()

    half = side // 2
    yield alike("space_to_batch", turned((half, 2, half, 2, -1), 1, 3, 0, 2, 4), image, block=2)
    yield alike(
        "batch_to_space",
        turned((2, 2, half, half, -1), 2, 0, 3, 1, 4),
        image.reshape(4, half, half, -1),
        block=2,
    )
    yield alike("channel_shuffle", turned((-1, 2, channels // 2), 0, 2, 1), image, groups=2)
    yield alike("convert_fully_connected_weights", turned((n, -1, 4), 0, 2, 1), x, input_shape=(n // 4, 2, 2))
    yield alike("reorder_weights", turned((-1, 4, n), 0, 2, 1), x)
    yield alike("col2im", np.copy, image.reshape(1, -1, channels), size=(side, side))
    windows = partial(np.lib.stride_tricks.sliding_window_view, window_shape=(3, 3), axis=(1, 2))
    yield alike("im2col", lambda x: np.moveaxis(windows(x), 3, -1).copy(), image_of(n, 8), size=3)

    def spread(x: Array) -> Array:
        result = np.zeros((1, 2 * side - 1, 2 * side - 1, 16), "float32")
        result[:, ::2, ::2] = x
        return result

    yield alike("insert_zeros", spread, image_of(n, 16), stride=2)
