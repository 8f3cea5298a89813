"""The stages that have schedules of their own."""

from dataclasses import dataclass
from typing import NamedTuple

from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import Pattern, Tensor


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    outputs: int

    def cell(self, output: Expr, offset: Expr) -> Expr:
        """Return the input index of one cell of an output's window. It may lie in the padding."""
        return output * self.stride + offset * self.dilation - self.before

    @property
    def span(self) -> int:
        """The distance from the window's first cell to just past its last."""
        return self.dilation * (self.size - 1) + 1

    @property
    def reach(self) -> int:
        """The cells that all windows cover together, from the first cell of padding."""
        return (self.outputs - 1) * self.stride + self.span


@dataclass(frozen=True, eq=False)
class Product(Pattern):
    """stage[z, m, n] = bias[z, n] + sum over k of (lhs[z, m, k] - its zero point) * (rhs[z, k, n] - its).

    The stage is float32 or int32. Batches that share one rhs are part of m; z counts arm_gemm's multis.
    """

    lhs: Tensor
    rhs: Tensor
    bias: Tensor | None  # of the stage's type


@dataclass(frozen=True, eq=False)
class Convolution(Product):
    """A product whose lhs is the im2col of an NHWC `image`.

    z is the group, m is (batch, y, x) and k is (dy, dx, c).
    """

    image: Tensor
    down: Sweep
    across: Sweep

    @property
    def tensors(self) -> list[Tensor]:
        """The im2col is left out: it is never stored, only computed where it is read."""
        return [tensor for tensor in super().tensors if tensor is not self.lhs]


@dataclass(frozen=True, eq=False)
class Depthwise(Pattern):
    """stage[b, y, x, c] = bias[c] + the window of image[b, :, :, c // multiplier] times weights[:, :, c]."""

    image: Tensor
    weights: Tensor
    bias: Tensor | None
    down: Sweep
    across: Sweep
