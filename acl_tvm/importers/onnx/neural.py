"""ONNX's convolutions, products, pooling and normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import acl_tvm as acl
from acl_tvm.errors import one_of
from acl_tvm.importers import layers, operations
from acl_tvm.importers.nodes import Node, refuse
from acl_tvm.importers.onnx.table import converts
from acl_tvm.importers.operations import apply
from acl_tvm.importers.values import (
    Steps,
    Value,
    along,
    arranged,
    channels_last,
    is_quantized,
    numbers,
    positions,
    real,
    reshape,
    transpose,
)
from acl_tvm.spec import Array, Spec


def requantize(sums: Any, x_scale: Array, w_scale: Array, spec: Spec, steps: Steps) -> Any:
    """ONNX scales its sums in float32 and rounds them once, where ACL's fixed point would round twice."""
    scaled = acl.multiply(acl.cast(sums, "float32"), x_scale * w_scale / np.float32(spec.scale))
    return operations.from_steps(scaled, spec, steps)


def window(
    extents: Sequence[int],
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> dict[str, Any]:
    one_of("auto_pad", auto_pad, ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
    rank = len(extents)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = np.reshape(pads if pads and auto_pad != "VALID" else [0] * 2 * rank, (2, rank)).T.tolist()
    if auto_pad.startswith("SAME"):
        padding = layers.same_padding(extents, kernel_shape, strides, dilations)
        padding = [pair[::-1] for pair in padding] if auto_pad == "SAME_LOWER" else padding
    return {"stride": strides, "dilation": dilations, "padding": padding}


def convolution(x: Any, w: Any, group: int = 1, **options: Any) -> layers.Layer:
    order, options["kernel_shape"] = channels_last(x.ndim), w.shape[2:]
    return layers.convolution(x, transpose(w, order), order, group, **window(x.shape[2:], **options))


@converts("Conv")
def conv(x: Any, w: Any, bias: Any = None, **options: Any) -> Value:
    return convolution(x, w, **options).result(bias, requantize)


@converts("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return layers.with_vectors(lambda a, b: layers.product(a, b).result(None, requantize), a, b)


@converts("Gemm")
def gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    layer = layers.product(*(transpose(x, (1, 0)) if swap else x for x, swap in ((a, transA), (b, transB))))
    channels = layer.w.shape[-1]
    if c is not None and alpha == beta == 1 and c.shape in ((channels,), (1, channels)):
        return layer.result(reshape(c, (channels,)), requantize)
    result = layer.result(None, requantize)
    result = result if alpha == 1 else apply("multiply", result, alpha)
    return (
        result
        if c is None or not beta
        else operations.add(result, c if beta == 1 else apply("multiply", c, beta))
    )


@converts("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
def pool(
    x: Any,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    p: int = 2,
    storage_order: int = 0,
    node: Node,
    **options: Any,
) -> Any:
    order, size = channels_last(x.ndim), options.setdefault("kernel_shape", x.shape[2:])
    sweep = window(x.shape[2:], **options) | {"size": size}
    function = layers.spatial(lambda rank: getattr(acl, f"pool{rank}d"), sweep, ceil_mode=bool(ceil_mode))
    if "Max" in node.kind and any(node.outputs[1:]):
        return _with_indices(function, x, storage_order)
    if "Max" in node.kind:
        return Value(function(arranged(x, order), kind="max"), order)
    if "Average" in node.kind:

        def average(**result: Any) -> Any:
            return function(arranged(x, order), kind="avg", exclude_padding=not count_include_pad, **result)

        return operations.quantizable(average, order) if is_quantized(x) else Value(average(), order)
    powers = apply("power", apply("abs", operations.cast(real(x), np.dtype("float32"))), float(p), order=order)
    if ceil_mode:
        sweep["padding"] = _overhung(x.shape[2:], sweep, function(powers.tensor, kind="avg").shape[1:-1])
        function = layers.spatial(lambda rank: getattr(acl, f"pool{rank}d"), sweep)
    total = apply("multiply", Value(function(powers.tensor, kind="avg"), order), float(math.prod(size)))
    return operations.cast(apply("sqrt", total) if p == 2 else apply("power", total, 1 / p), x.dtype)


def _overhung(extents: Sequence[int], sweep: dict[str, Any], outputs: Sequence[int]) -> list[tuple[int, int]]:
    """Return the padding that holds the last window whole."""
    axes = zip(
        extents, outputs, *(sweep[name] for name in ("size", "stride", "dilation", "padding")), strict=True
    )
    return [
        (before, max((count - 1) * step + gap * (size - 1) + 1 - extent - before, 0))
        for extent, count, size, step, gap, (before, _) in axes
    ]


def _with_indices(function: Any, x: Any, storage_order: int) -> list[Value]:
    """Our indices count from a batch item in NHWC, and ONNX's from the whole tensor in NCHW."""
    order, channels = channels_last(x.ndim), x.shape[1]
    largest, places = function(arranged(x, order), kind="max", return_indices=True)
    pixels = np.arange(math.prod(x.shape[2:]))
    numbering = pixels.reshape(x.shape[2:], order="F" if storage_order else "C").ravel()
    within = Value(acl.gather(numbering, acl.floor_divide(places, channels)), order)
    starts = np.arange(x.shape[0] * channels).reshape(-1, channels, *[1] * (x.ndim - 2)) * pixels.size
    return [Value(largest, order), apply("add", within, starts)]


@converts("BatchNormalization")
def batch_normalization(
    x: Any,
    *statistics: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    refuse(training_mode=training_mode or None, spatial=None if spatial else 0)
    if not any(isinstance(each, Value) for each in statistics):
        return layers.batch_normalization(x, *statistics, epsilon=epsilon)
    order, (gamma, beta, mean, variance) = channels_last(x.ndim), (arranged(real(each)) for each in statistics)
    return Value(
        acl.batch_normalization(arranged(real(x), order), mean, variance, gamma, beta, epsilon=epsilon), order
    )


def normalized(x: Any, gamma: Any, beta: Any, axes: Sequence[int], epsilon: float) -> Value:
    order = x.order if isinstance(x, Value) else None
    return apply(
        "layer_normalization", x, gamma, beta, order=order, axis=tuple(positions(x, axes)), epsilon=epsilon
    )


@converts("LayerNormalization")
def layer_normalization(
    x: Any,
    gamma: Any,
    beta: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Value]:
    axes = range(range(x.ndim)[axis], x.ndim)
    results = [normalized(x, gamma, beta, axes, epsilon)]
    if any(node.outputs[1:]):
        wide = operations.cast(x, np.dtype("float32"))
        mean = operations.reduce("mean", wide, axes, True)
        variance = operations.reduce("mean", apply("squared_difference", wide, mean), axes, True)
        results += [mean, apply("rsqrt", apply("add", variance, epsilon))]
    return results


@converts("InstanceNormalization")
def instance_normalization(x: Any, gamma: Any, beta: Any, *, epsilon: float = 1e-5) -> Value:
    return normalized(x, along(gamma, 1, x.ndim), along(beta, 1, x.ndim), range(2, x.ndim), epsilon)


@converts("LpNormalization")
def unit_length(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    one_of("p", p, [1, 2])
    wide = operations.cast(x, np.dtype("float32"))
    length = operations.reduce("sum", apply("abs" if p == 1 else "square", wide), [axis], True)
    length = length if p == 1 else apply("sqrt", length)
    return operations.cast(apply("divide", wide, apply("select", length, length, 1.0)), x.dtype)


@converts("LRN")
def local_response(x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Any:
    image = x if x.ndim == 4 else reshape(x, (*x.shape[:2], 1, math.prod(x.shape[2:])))
    options = {"size": size, "alpha": alpha, "beta": beta, "kappa": bias}
    return reshape(apply("local_response_normalization", image, order=channels_last(4), **options), x.shape)


@converts("ConvTranspose")
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    group: int = 1,
    output_padding: Any = 0,
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **options: Any,
) -> Value:
    order, (channels, each, *size), options["kernel_shape"] = channels_last(x.ndim), w.shape, w.shape[2:]
    sweep = window(x.shape[2:], **options)
    full, (before, after) = (
        layers.spread(x.shape[2:], size, sweep) + output_padding,
        np.transpose(sweep["padding"]),
    )
    outputs = full - before - after
    if output_shape or auto_pad.startswith("SAME"):
        outputs = output_shape[-len(size) :] or np.minimum(np.multiply(x.shape[2:], sweep["stride"]), full)
        before = ((full - outputs).clip(0) + (auto_pad != "SAME_UPPER")) // 2
    w = transpose(reshape(w, (group, channels // group, each, *size)), (0, *range(2, x.ndim + 1), 1))
    sweep["padding"], w = before.tolist(), reshape(w, (group * each, *size, channels // group))
    return layers.transposed(x, w, order, group, outputs, **sweep).result(bias, requantize)


@converts("MaxUnpool")
def unpool(x: Any, indices: Any, output_shape: Any = None, **options: Any) -> Any:
    """The indices count through the whole tensor, as it is without `output_shape`."""
    sweep = window(x.shape[2:], **options)
    extents = layers.spread(x.shape[2:], options["kernel_shape"], sweep) - np.sum(sweep["padding"], axis=1)
    shape, row = (*x.shape[:2], *extents.tolist()), (1, 1, 1, -1)
    flat = (arranged(reshape(each, row)) for each in (x, indices))
    result = reshape(Value(acl.max_unpool2d(*flat, (1, math.prod(shape)), layout="NCHW")), shape)
    wanted = numbers("output_shape", output_shape, shape)
    return operations.pad(result, [(0, want - have) for want, have in zip(wanted, shape, strict=True)])
