"""GEMMLowp's offset contribution: what turns a raw sum of stored values into a product's meaning."""

from collections.abc import Callable

from tvm import te

from acl_tvm.graph.patterns import Convolution, Product
from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import Tensor, compute, ravel
from acl_tvm.spec import Spec


def offsets(product: Product, lhs_zero: int, rhs_zero: int) -> tuple[Tensor | None, Tensor | None]:
    """Return the terms to add for each column (multis, N), bias included, and for each row (multis, M).

    They are for a kernel that multiplies operands in which real zero is `lhs_zero` and `rhs_zero`. Those are
    the tensors' zero points, unless the kernel shifts the values to suit an instruction.
    """
    lhs, rhs, bias = product.lhs, product.rhs, product.bias
    (multis, rows, depth), columns = lhs.shape, rhs.shape[2]
    start, row_terms = bias, None
    if lhs_zero:
        sums = _sums((multis, columns), (depth,), lambda z, n, k: rhs(z, k, n))
        offset = lhs_zero * depth * rhs.spec.zero_point
        start = compute(
            sums.spec, lambda z, n: (offset if bias is None else bias(z, n) + offset) - sums(z, n) * lhs_zero
        ).store()
    if rhs_zero:
        window = (product.down.size, product.across.size) if isinstance(product, Convolution) else (1, 1)
        cells = (*window, depth // (window[0] * window[1])) if window != (1, 1) else (depth,)
        totals, shift = _sums((multis, rows), cells, lhs), (lhs_zero - lhs.spec.zero_point) * depth
        row_terms = compute(totals.spec, lambda z, m: (totals(z, m) + shift) * -rhs_zero).store()
    return start, row_terms


def _sums(shape: tuple[int, int], cells: tuple[int, ...], element: Callable[..., Expr]) -> Tensor:
    axes = [te.reduce_axis((0, extent), "k") for extent in cells]
    k = ravel([axis.var for axis in axes], cells)
    return compute(Spec(shape, "int32"), lambda z, p: te.sum(element(z, p, k).astype("int32"), axes))
