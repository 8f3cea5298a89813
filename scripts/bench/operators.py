"""A call of every operator, on a small or a large input, beside the same work in NumPy or ONNX Runtime.

NumPy is the peer where it has the function. Its views are copied, since our results are arrays of their own.
Images are NHWC here and NCHW in ONNX Runtime, each side's best, unless a case says NCHW.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import acl_tvm as acl
from acl_tvm.spec import Array
from bench.cases import Case, Data, draw
from bench.one_node import session


class Peer(NamedTuple):
    name: str
    start: Callable[[], Callable[[], Any]]  # prepares the call
    as_ours: Callable[[Array], Array] | None = np.asarray  # None if the results cannot be compared


Pair = tuple[Case, Peer]


def numpy(fn: Callable[..., Any], *inputs: Any, same: bool = True) -> Peer:
    return Peer("NumPy", lambda: partial(fn, *inputs), np.asarray if same else None)


def onnx(op: str, *inputs: Any, same: bool = True, **attributes: Any) -> Peer:
    return Peer("ONNX Runtime", partial(session, op, *inputs, **attributes), np.asarray if same else None)


def imaged(op: str, *inputs: Any, **attributes: Any) -> Peer:
    """ONNX Runtime, given our operands with their channels moved first."""
    moved = [np.moveaxis(x, -1, 1).copy() if np.ndim(x) > 3 else x for x in inputs]
    return onnx(op, *moved, **attributes)._replace(as_ours=lambda y: np.moveaxis(y, 1, -1))


def ours(op: str, *inputs: Data, fixed: tuple[Any, ...] = (), note: str = "", **options: Any) -> Case:
    """`fixed` are the operands that follow the inputs, as constants."""
    shape = "x".join(map(str, inputs[0].shape)) + f" {inputs[0].dtype}" if inputs else ""
    name = " ".join(filter(None, [op, note, shape]))
    if op in ("concatenate", "stack"):
        return Case(name, lambda lib, *xs: getattr(lib, op)(xs, **options), inputs)
    return Case(name, lambda lib, *xs: getattr(lib, op)(*xs, *fixed, **options), inputs)


def alike(op: str, fn: Callable[..., Any], *inputs: Array, note: str = "", **options: Any) -> Pair:
    return ours(op, *inputs, note=note, **options), numpy(fn, *inputs)


def _indices(high: int, *shape: int) -> Array:
    return np.random.default_rng(0).integers(0, high, shape)


def elementwise(n: int) -> Iterator[Pair]:
    a, b, c = draw(n, n), draw(n, n, seed=1), draw(n)
    positive, bytes_, others, mask = (
        abs(a) + 0.5,
        draw(n, n, dtype="uint8"),
        draw(n, n, dtype="uint8", seed=1),
        a > b,
    )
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
    steps, scale, sums = draw(n, n, dtype="int8"), np.float32(1 / 128), _indices(20000, n, n).astype("int32")
    yield ours("quantize", a, scale=scale), onnx("QuantizeLinear", a, scale, np.int8(0))
    yield ours("dequantize", steps), onnx("DequantizeLinear", steps.values, scale)
    yield alike(
        "output_stage", lambda x: np.rint(x * scale).clip(-128, 127).astype("int8"), sums, multiplier=scale
    )
    yield alike("offset_contribution", lambda x, each: x - 3 * each, sums, sums[0], depth=9, lhs_zero_point=3)


def reducing(n: int) -> Iterator[Pair]:
    x, targets = draw(n, n), _indices(n, n)
    for op in "sum mean max min argmax argmin".split():
        for axis in (0, 1):
            yield alike(op, partial(getattr(np, op), axis=axis), x, axis=axis, note=f"axis {axis}")
    yield alike("prod", partial(np.prod, axis=1), 1 + x / n, axis=1)
    yield ours("sum_of_squares", x, axis=1), onnx("ReduceSumSquare", x, np.array([1]))
    yield ours("top_k", x, k=5), onnx("TopK", x, np.array([5]), outputs=2)
    yield ours("top_k", x, k=n // 2, note="half"), onnx("TopK", x, np.array([n // 2]), outputs=2)
    yield alike("in_top_k", lambda x, at: (x > x[np.arange(n), at, None]).sum(1) < 5, x, targets, k=5)


def normalising(n: int) -> Iterator[Pair]:
    x, image, row = draw(n, n), _image(n), draw(n)
    channel = abs(draw(image.shape[3])) + 0.5
    yield ours("softmax", x), onnx("Softmax", x)
    yield ours("log_softmax", x), onnx("LogSoftmax", x)
    yield ours("layer_normalization", x, fixed=(row, row)), onnx("LayerNormalization", x, row, row)
    yield ours("l2_normalize", x), onnx("LpNormalization", x)
    statistics = (channel,) * 4
    yield (
        ours("batch_normalization", image, fixed=statistics, epsilon=1e-5),
        imaged("BatchNormalization", image, *statistics),
    )
    yield (
        ours("instance_normalization", image, fixed=statistics[:2]),
        imaged("InstanceNormalization", image, *statistics[:2]),
    )
    yield ours("local_response_normalization", image), imaged("LRN", image, size=5)
    yield ours("normalize_planar_yuv", image, fixed=statistics[:2]), numpy(lambda: (image - channel) / channel)
    yield alike(
        "fuse_batch_normalization",
        lambda w, b, m, v: (w / np.sqrt(v + 1e-3)[:, None], (b - m) / np.sqrt(v + 1e-3)),
        x,
        row,
        row,
        abs(row),
    )
    gain, steps = (
        acl.Quantized(np.full(n, 4096, "int16"), 2**-12),
        acl.Quantized((x * 9000).astype("int16"), 2**-12),
    )
    yield (
        ours("qlstm_layer_normalization", steps, fixed=(gain, np.zeros(n, "int32"))),
        onnx("LayerNormalization", x, row, row, same=False),
    )


def _image(n: int, channels: int | None = None) -> Array:
    return draw(1, *[max(n // 8, 4)] * 2, channels or min(n // 2, 64))


def moving(n: int) -> Iterator[Pair]:
    x, image, rows = draw(n, n), _image(n), _indices(n, n)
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
    for each in image, _image(4 * n, 3):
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
    cells, pairs = _indices(n, n, n), _indices(n, n * n // 8, 2)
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
    yield alike("im2col", lambda x: np.moveaxis(windows(x), 3, -1).copy(), _image(n, 8), size=3)

    def spread(x: Array) -> Array:
        result = np.zeros((1, 2 * side - 1, 2 * side - 1, 16), "float32")
        result[:, ::2, ::2] = x
        return result

    yield alike("insert_zeros", spread, _image(n, 16), stride=2)


def windowed(n: int) -> Iterator[Pair]:
    image = _image(n)
    window: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2]}
    side, volume = image.shape[1], image.reshape(1, 4, -1, image.shape[2] // 2, image.shape[3])
    yield ours("pool2d", image, kind="max", size=2, note="max"), imaged("MaxPool", image, **window)
    yield (
        ours("pool2d", image, kind="avg", size=3, stride=1, note="avg"),
        imaged("AveragePool", image, kernel_shape=[3, 3]),
    )
    yield (
        ours("pool3d", volume, kind="max", size=2),
        imaged("MaxPool", volume, kernel_shape=[2] * 3, strides=[2] * 3),
    )
    first = np.moveaxis(image, -1, 1).copy()
    peaks, places = session("MaxPool", first, outputs=2, **window)()
    yield (
        ours("max_unpool2d", peaks, places.astype("int32"), size=side, layout="NCHW"),
        onnx("MaxUnpool", peaks, places, live=2, **window),
    )
    twice, small, photo = np.array([1, 1, 2, 2], "float32"), _image(n // 2), _image(4 * n, 3)
    for method, mode in {"nearest": "nearest", "bilinear": "linear"}.items():
        yield (
            ours("resize", small, scales=2, method=method, note=method),
            imaged("Resize", small, None, twice, mode=mode),
        )
        planes = first[:, :16]
        options: dict[str, Any] = {"method": method, "layout": "NCHW", "note": f"{method} NCHW"}
        yield ours("resize", planes, scales=2, **options), onnx("Resize", planes, None, twice, mode=mode)
    shrunk = np.array([1, 3, side + 3, side + 3])
    yield (
        ours("resize", photo, size=side + 3, note="down"),
        imaged("Resize", photo, None, None, shrunk, mode="linear"),
    )
    yield alike("crop", lambda x: x[:, 1:-1, 1:-1].copy(), image, start=1, end=side - 2)
    corners = np.sort(abs(draw(n // 8, 2, 2)), 1).reshape(-1, 4)
    rois, batch = np.pad(corners * (side - 1), ((0, 0), (1, 0))), np.zeros(n // 8, "int64")
    aligned = imaged("RoiAlign", image, rois[:, 1:].copy(), batch, live=3, output_height=7, output_width=7)
    yield ours("roi_align", image, rois, size=7, aligned=True), aligned
    yield ours("roi_pool", image, rois, size=7), imaged("MaxRoiPool", image, rois, live=2, pooled_shape=[7, 7])
    # The nearest peer: one bilinear sample a bin.
    sampled = imaged(
        "RoiAlign", image, rois[:, 1:].copy(), batch, live=3, output_height=7, output_width=7, sampling_ratio=1
    )
    yield ours("crop_resize", image, corners, batch, size=7), sampled._replace(as_ours=None)


def multiplying(n: int) -> Iterator[Pair]:
    a, image = draw(n // 4, n // 4), _image(n // 2, min(n // 2, 32))
    channels = image.shape[3]
    yield ours("gemm", a, fixed=(a,)), onnx("Gemm", a, a)
    yield alike("matmul", np.matmul, a, a)
    yield ours("fully_connected", a, fixed=(a,)), onnx("Gemm", a, a, transB=1)
    w, each = draw(channels, 3, 3, channels), draw(channels, 3, 3, 1)
    yield ours("conv2d", image, fixed=(w,), padding=1), imaged("Conv", image, w, pads=[1] * 4)
    yield (
        ours("depthwise_conv2d", image, fixed=(np.moveaxis(each[..., 0], 0, -1),)),
        imaged("Conv", image, each, group=channels),
    )
    w, volume = draw(channels, 3, 3, 3, channels), image.reshape(1, 4, -1, image.shape[2] // 2, channels)
    yield ours("conv3d", volume, fixed=(w,), padding=1), imaged("Conv", volume, w, pads=[1] * 6)
    for size in 3, 4:
        w = draw(channels, size, size, channels)
        transposed = imaged("ConvTranspose", image, w.swapaxes(0, 3), strides=[2, 2], pads=[1] * 4)
        yield (
            ours("conv2d_transpose", image, fixed=(w,), stride=2, padding=1, note=f"{size}x{size}"),
            transposed,
        )
    w = draw(channels, 9, 9, channels)
    yield ours("fft_conv2d", image, fixed=(w,), padding=4), imaged("Conv", image, w, pads=[4] * 4)


def recurrent(n: int) -> Iterator[Pair]:
    times, size = max(n // 32, 2), max(n // 4, 8)
    for batch in 1, 8:
        x = draw(times, batch, size)
        w = draw(4 * size, size) / size
        yield (
            ours("rnn", x, fixed=(w[:size],) * 2),
            onnx("RNN", x, w[None, :size], w[None, :size], hidden_size=size),
        )
        peer = onnx(
            "LSTM", x, *[w.reshape(4, size, size)[[0, 3, 1, 2]].reshape(1, -1, size)] * 2, hidden_size=size
        )
        yield ours("lstm", x, fixed=(w, w)), peer
        steps = acl.Quantized(draw(4 * size, size, dtype="int8").values, 2.0**-10)
        yield ours("qlstm", draw(*x.shape, dtype="int8"), fixed=(steps, steps)), peer._replace(as_ours=None)


def _decode(boxes: Array, deltas: Array) -> Array:
    size = boxes[:, 2:] - boxes[:, :2] + 1
    centre, half = boxes[:, :2] + size * (0.5 + deltas[:, :2]), size * np.exp(deltas[:, 2:]) / 2
    return np.hstack([centre - half, centre + half]).clip(0, 511)


def detecting(n: int) -> Iterator[Pair]:
    side = max(n // 32, 2)
    count = 4 * side * side
    corner, deltas, scores = abs(draw(count, 2)) * 400, draw(count, 4), abs(draw(1, 4, count))
    boxes = np.hstack([corner, corner + 100])

    def chosen(wanted: int, classes: int) -> Peer:
        limits = np.array([wanted]), np.array([0.5], "float32"), np.array([0.3], "float32")
        return onnx("NonMaxSuppression", boxes[None], scores[:, :classes], *limits, live=2, same=False)

    def priors() -> Array:
        centres = (np.indices((side, side), "float32")[::-1].reshape(2, -1, 1).T + 0.5) / side
        halves = np.array([[0.1, 0.1], [0.14, 0.07], [0.07, 0.14]], "float32")[:, None]
        return np.stack(
            [corners := np.concatenate([centres - halves, centres + halves], -1), np.full_like(corners, 0.1)]
        )

    yield ours("non_max_suppression", boxes, scores[0], max_output=100, score_threshold=0.3), chosen(100, 4)
    yield alike("bounding_box_transform", _decode, boxes, deltas, image_size=512)
    yield ours("prior_box", grid=side, image_size=300, min_sizes=60, aspect_ratios=2), numpy(priors, same=False)
    # These two have no peer, so they are held to the time of their suppression alone.
    by_box = scores.swapaxes(1, 2).copy()
    thresholds: dict[str, Any] = {"iou_threshold": 0.5, "score_threshold": 0.3}
    anchors = np.hstack([corner, np.full_like(corner, 100)])
    yield (
        ours(
            "detection_post_process", deltas[None], by_box, fixed=(anchors,), max_detections=100, **thresholds
        ),
        chosen(100, 1),
    )
    maps = scores[0, 0].reshape(1, side, side, 4), deltas.reshape(1, side, side, 16) / 4
    options: dict[str, Any] = {
        "image_size": 512,
        "iou_threshold": 0.5,
        "pre_nms_top_n": 1000,
        "post_nms_top_n": 100,
    }
    yield ours("generate_proposals", *maps, fixed=(boxes[:4] / 4,), **options), chosen(100, 1)


def transforming(n: int) -> Iterator[Pair]:
    for op, shape in (
        ("fft", (n // 4, n)),
        ("fft", (n * n // 16,)),
        ("fft", (n // 4, 15 * n // 16)),
        ("fft2", (n // 2, n // 2)),
    ):
        pairs = draw(*shape, 2)
        peer = numpy(getattr(np.fft, op), pairs.view("complex64")[..., 0])
        yield ours(op, pairs), peer._replace(as_ours=lambda z: np.stack([z.real, z.imag], -1))


FAMILIES = [
    elementwise,
    reducing,
    normalising,
    moving,
    windowed,
    multiplying,
    recurrent,
    detecting,
    transforming,
]
SIZES = {"small": 16, "large": 1024}  # the side of a matrix; the other inputs are of about as many elements
