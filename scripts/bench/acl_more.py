"""More of Arm Compute Library behind acl_tvm's names: a sample of each further family."""

from collections.abc import Sequence
from typing import Any

from acl_tvm.spec import Spec
from bench.acl_peer import AclScript, Operand, Tensor, _axis, _like, _spec


class MoreScript(AclScript):
    def prelu(self, x: Tensor, alpha: Operand) -> Tensor:
        return self._broadcast("prelu", x, alpha)

    def exp(self, x: Tensor) -> Tensor:
        return self._call("exp", [x], x.spec)

    def select(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._call("select", [condition, a, b], a.spec)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self._call("cast", [x], Spec(x.spec.shape, dtype))

    def quantize(self, x: Tensor, scale: float) -> Tensor:
        return self._call("quantize", [x], Spec(x.spec.shape, "int8", scale))

    def dequantize(self, x: Tensor) -> Tensor:
        return self._call("dequantize", [x], Spec(x.spec.shape))

    def batch_normalization(
        self, x: Tensor, mean: Operand, variance: Operand, gamma: Operand, beta: Operand
    ) -> Tensor:
        return self._call("batch_norm", [x, mean, variance, beta, gamma], x.spec, epsilon=1e-3)

    def l2_normalize(self, x: Tensor) -> Tensor:
        return self._call("l2_normalize", [x], x.spec, axis=0)

    def layer_normalization(self, x: Tensor) -> Tensor:
        return self._call("mean_stddev_normalize", [x], x.spec, epsilon=1e-5)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return self._reduce("sum", x, axis, x.spec.dtype)

    def mean(self, x: Tensor, axis: int) -> Tensor:
        return self._reduce("mean", x, axis, x.spec.dtype)

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        return self._reduce("argmax", x, axis, "int32")

    def transpose(self, x: Tensor, axes: Sequence[int] = (1, 0)) -> Tensor:
        order: dict[str, Any] = {f"order{_axis(x, new)}": _axis(x, old) for new, old in enumerate(axes)}
        out = _like(x, [x.spec.shape[axis] for axis in axes])
        return self._call("permute" if len(axes) > 2 else "transpose", [x], out, rank=len(axes), **order)

    def pad(self, x: Tensor, pad_width: Sequence[tuple[int, int]]) -> Tensor:
        sides: dict[str, Any] = {}
        for axis, (before, after) in enumerate(pad_width[::-1]):
            sides |= {f"before{axis}": before, f"after{axis}": after}
        shape = [extent + sum(pair) for extent, pair in zip(x.spec.shape, pad_width, strict=True)]
        return self._call("pad", [x], _like(x, shape), rank=len(shape), **sides)

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        return self._call(
            "gather", [x, indices], _like(x, indices.spec.shape + x.spec.shape[1:]), axis=_axis(x, 0)
        )

    def concatenate(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        shape = list(xs[0].spec.shape)
        shape[axis] = sum(x.spec.shape[axis] for x in xs)
        return self._call("concatenate", xs, _like(xs[0], shape), axis=_axis(xs[0], axis))

    def depth_to_space(self, x: Tensor, block: int) -> Tensor:
        n, h, w, c = x.spec.shape
        return self._call(
            "depth_to_space", [x], _like(x, (n, h * block, w * block, c // block**2)), block=block
        )

    def resize(self, x: Tensor, size: int, method: str) -> Tensor:
        out = _like(x, (x.spec.shape[0], size, size, x.spec.shape[3]))
        return self._call("resize", [x], out, bilinear=method == "bilinear")

    def conv2d_transpose(self, x: Tensor, w: Operand, bias: Operand, stride: int, padding: int) -> Tensor:
        (batch, *image, _), (channels, *window, _) = x.spec.shape, _spec(w).shape
        grown = [stride * (extent - 1) + size - 2 * padding for extent, size in zip(image, window, strict=True)]
        sides: dict[str, Any] = dict.fromkeys(["top", "left", "bottom", "right"], padding)
        out = _like(x, (batch, *grown, channels))
        return self._call("conv2d_transpose", [x, w, bias], out, stride_x=stride, stride_y=stride, **sides)

    def conv3d(self, x: Tensor, w: Any, bias: Operand, padding: int) -> Tensor:
        """The window is padded to keep the size. ACL's weights are DHWIO."""
        out = _like(x, (*x.spec.shape[:-1], len(w)))
        return self._call("conv3d", [x, w.transpose(1, 2, 3, 4, 0), bias], out, layout="NDHWC", pad=padding)

    def rnn(self, x: Tensor, w: Operand, r: Any, bias: Operand, h: Tensor) -> Tensor:
        result = self._call("rnn", [x, w, r.T, bias, h], h.spec, "tanh")
        self.lines = [line.replace("NHWC", "NCHW") for line in self.lines]  # it finds a matrix's axes by layout
        return result

    def roi_align(self, x: Tensor, rois: Tensor, size: int, sampling_ratio: int) -> Tensor:
        out = _like(x, (rois.spec.shape[0], size, size, x.spec.shape[3]))
        return self._call("roi_align", [x, rois], out, size=size, samples=sampling_ratio)

    def fft(self, x: Tensor) -> Tensor:
        return self._call("fft", [x], x.spec, layout="complex")

    def input(self, data: Any, layout: str = "NHWC", constant: bool = False) -> Tensor:
        """Five axes are a volume, and three that end in a pair are complex."""
        rank = len(data.shape)
        special = (
            "NDHWC"
            if rank == 5
            else "complex"
            if rank == 3 and data.shape[-1] == 2 and not constant
            else layout
        )
        return super().input(data, special, constant)

    def _reduce(self, kind: str, x: Tensor, axis: int, dtype: str) -> Tensor:
        shape = [1 if at == axis else extent for at, extent in enumerate(x.spec.shape)]
        chosen: dict[str, Any] = {kind: 1}
        return self._call("reduce", [x], Spec(shape, dtype), axis=_axis(x, axis), **chosen)
