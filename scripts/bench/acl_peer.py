"""Arm Compute Library behind acl_tvm's function names, so that one definition of a case serves both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from acl_tvm.errors import one_of
from acl_tvm.spec import Array, Quantized, Spec, spec_of
from bench.cases import values_of
from bench.windows import Window

_ACTIVATIONS = (None, "relu", "relu6", "tanh", "sigmoid", "gelu", "hard_swish")


class Tensor(NamedTuple):
    number: int
    spec: Spec


Operand = Tensor | Array | Quantized


class AclScript:
    """Records calls as the input of native/acl_driver.cpp. Images are NHWC."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.data: dict[int, bytes] = {}
        self._tensors = 0

    def input(self, data: Array | Quantized, layout: str = "NHWC", constant: bool = False) -> Tensor:
        tensor = self._declare(spec_of(data), layout, constant)
        self.data[tensor.number] = values_of(data).tobytes()
        return tensor

    def gemm(self, a: Tensor, b: Operand, c: Operand | None = None, *, activation: str | None = None) -> Tensor:
        out = Spec((*a.spec.shape[:-1], _spec(b).shape[-1]), a.spec.dtype)
        if not a.spec.quantized:
            return self._call("gemm", [a, b, c], out, activation)
        # GEMMLowp adds its offsets, so only zero points of 0 mean the same on both sides.
        one_of("zero points", (a.spec.zero_point, _spec(b).zero_point), [(0, 0)])
        return self._call("gemmlowp", [a, b, c], Spec(out.shape, "int32"), activation)

    def matmul(self, a: Tensor, b: Tensor, *, adj_lhs: bool = False, adj_rhs: bool = False) -> Tensor:
        shape = (*a.spec.shape[:-2], a.spec.shape[-1 if adj_lhs else -2], b.spec.shape[-2 if adj_rhs else -1])
        return self._call("matmul", [a, b], _like(a, shape), adj_lhs=adj_lhs, adj_rhs=adj_rhs)

    def fully_connected(
        self, x: Tensor, w: Operand, bias: Operand | None = None, *, activation: str | None = None, **out: Any
    ) -> Tensor:
        shape = (*x.spec.shape[:-1], _spec(w).shape[0])
        return self._call("fully_connected", [x, w, bias], _like(x, shape, **out), activation)

    def conv2d(self, x: Tensor, w: Operand, bias: Operand | None = None, **options: Any) -> Tensor:
        channels, height, width, _ = _spec(w).shape
        return self._slide("conv2d", [x, w, bias], (height, width), channels, {}, **options)

    def depthwise_conv2d(self, x: Tensor, w: Operand, bias: Operand | None = None, **options: Any) -> Tensor:
        height, width, channels = _spec(w).shape
        more = {"multiplier": channels // x.spec.shape[3]}
        return self._slide("depthwise_conv2d", [x, w, bias], (height, width), channels, more, **options)

    def pool2d(
        self, x: Tensor, kind: str, size: Any, *, exclude_padding: bool = False, **options: Any
    ) -> Tensor:
        one_of("kind", kind, ["max", "avg"])
        more = {kind: 1, "exclude_padding": exclude_padding}
        return self._slide("pool2d", [x], size, x.spec.shape[3], more, **{"stride": size} | options)

    def activation(self, x: Tensor, kind: str, **out: Any) -> Tensor:
        return self._call("activation", [x], _like(x, x.spec.shape, **out), kind)

    def add(self, a: Operand, b: Operand, *, activation: str | None = None, **out: Any) -> Tensor:
        total = self._broadcast("add", a, b, **out)
        clamped = total.spec.quantized and total.spec.zero_point == np.iinfo(total.spec.dtype).min
        return (
            total
            if activation is None or (activation == "relu" and clamped)
            else self.activation(total, activation)
        )

    def subtract(self, a: Operand, b: Operand, **out: Any) -> Tensor:
        return self._broadcast("subtract", a, b, **out)

    def multiply(self, a: Operand, b: Operand, **out: Any) -> Tensor:
        return self._broadcast("multiply", a, b, **out)

    def divide(self, a: Operand, b: Operand) -> Tensor:
        return self._broadcast("divide", a, b)

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        return self._broadcast("maximum", a, b)

    def softmax(self, x: Tensor, *, axis: int = -1, **out: Any) -> Tensor:
        return self._call("softmax", [x], _like(x, x.spec.shape, **out), axis=_axis(x, axis))

    def _broadcast(self, op: str, a: Operand, b: Operand, **out: Any) -> Tensor:
        return self._call(op, [a, b], _like(a, np.broadcast_shapes(_spec(a).shape, _spec(b).shape), **out))

    def _slide(
        self,
        op: str,
        operands: Sequence[Any],
        size: Any,
        channels: int,
        more: dict[str, Any],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        activation: str | None = None,
        **out: Any,
    ) -> Tensor:
        batch, *image, _ = operands[0].spec.shape
        window = Window.of(image, size, stride, padding, dilation)
        names = "size_y size_x stride_y stride_x dilation_y dilation_x top left bottom right".split()
        values = (*window.size, *window.stride, *window.dilation, *window.before, *window.after)
        result = _like(operands[0], (batch, *window.output, channels), **out)
        return self._call(
            op, operands, result, activation, "NHWC", **more | dict(zip(names, values, strict=True))
        )

    def _call(
        self,
        op: str,
        operands: Sequence[Operand | None],
        out: Spec,
        activation: str | None = None,
        layout: str = "NHWC",
        **options: Any,
    ) -> Tensor:
        """Call any function of the driver. Its options count axes from the innermost."""
        one_of("activation", activation, _ACTIVATIONS)
        tensors = [x if x is None or isinstance(x, Tensor) else self.input(x, layout, True) for x in operands]
        result = self._declare(out, layout, False)
        numbers = [-1 if tensor is None else tensor.number for tensor in [*tensors, result]]
        pairs = [f"{key} {float(value)}" for key, value in {**options, str(activation): 1}.items()]
        self.lines.append(" ".join(map(str, ["call", op, len(numbers), *numbers, *pairs])))
        return result

    def _declare(self, spec: Spec, layout: str, constant: bool) -> Tensor:
        kind = "channels" if spec.axis is not None else "q" * spec.quantized + spec.dtype
        shape = spec.shape[:-1] if layout == "complex" else spec.shape
        scales = np.ravel(spec.scale or []).tolist()
        words = ["tensor", kind, layout, int(constant), len(shape), *shape[::-1], spec.zero_point, *scales]
        self.lines.append(" ".join(map(str, words)))
        self._tensors += 1
        return Tensor(self._tensors - 1, spec)


def _spec(operand: Operand) -> Spec:
    return operand.spec if isinstance(operand, Tensor) else spec_of(operand)


def _like(x: Operand, shape: Sequence[int], out_scale: float | None = None, out_zero_point: int = 0) -> Spec:
    spec = replace(_spec(x), shape=tuple(shape))
    return replace(spec, scale=out_scale, zero_point=out_zero_point) if out_scale else spec


def _axis(x: Tensor, axis: int) -> int:
    """ACL counts axes from the innermost."""
    return (-1 - axis) % len(x.spec.shape)
