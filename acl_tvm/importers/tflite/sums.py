"""LiteRT's 8-bit sum and difference, to the bit.

The reference scales each operand, adds, and scales again. There are only 65,536 pairs of bytes, so a shorter
formula can be tried on them all: two 16-bit factors and one scaling almost always give the same results.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import acl_tvm as acl
from acl_tvm.importers.tflite.integers import centred, fixed_point, scaled
from acl_tvm.importers.values import Steps, step
from acl_tvm.spec import Array, Spec

if TYPE_CHECKING:
    from acl_tvm.graph.tensor import Tensor

HEADROOM = 20  # the bits by which the reference shifts its operands up
MULTIPLIERS, CANDIDATES = 2**17, 24  # how many are ranked by their error, and how many are then tried


def add(spec: Spec, steps: Steps, a: Any, b: Any, sign: int) -> "Tensor":
    from acl_tvm.graph.primitives import Expr, high_multiply, let, rounding_shift
    from acl_tvm.graph.tensor import compute
    from acl_tvm.operators.fixed_point import scaled_steps

    common = 2 * max(a.spec.scale, b.spec.scale)
    inner = [fixed_point(x.spec.scale / common) for x in (a, b)]
    outer = fixed_point(common / 2**HEADROOM / float(step(spec)))
    left, right = (np.arange(256).astype(x.dtype).astype("int64") - x.spec.zero_point for x in (a, b))
    left, bounds = left[:, None], np.subtract(steps, spec.zero_point)
    terms = [scaled_steps(*each, x << HEADROOM) for each, x in zip(inner, (left, right), strict=True)]
    expected = scaled_steps(*outer, terms[0] + sign * terms[1]).clip(*bounds)

    def agrees(q: int, factors: Array) -> bool:
        total = left * factors[0] + sign * right * factors[1]
        return np.array_equal(((total * q + 2**30) >> 31).clip(*bounds), expected)

    ratios = np.array([a.spec.scale, b.spec.scale]) / float(step(spec))
    short = next((each for each in _candidates(ratios) if agrees(*each)), None)

    def term(x: Any, side: int) -> Any:
        values, (q, shift) = centred(x), (each.item() for each in inner[side])

        def rescaled(*at: Expr) -> Expr:
            if short:
                return values(*at) * int(short[1][side])
            product = high_multiply(values(*at) << HEADROOM, q)
            return let(product, lambda x: rounding_shift(x + (x >> 31), -shift)) if shift else product

        return compute(values.spec, rescaled)

    total = (acl.add if sign > 0 else acl.subtract)(term(a, 0), term(b, 1))
    if not short:
        return scaled(total, *outer, spec, steps)
    total.reach = np.array([[-255], [255]]) * short[1].sum()
    return scaled(total, np.array(short[0]), np.array(0), spec, steps)


def _candidates(ratios: Array) -> Iterator[tuple[int, Array]]:
    """Yield multipliers q and 16-bit factors for which factor * q / 2**31 is closest to each ratio."""
    q = np.arange(MULTIPLIERS) + int(min(ratios.max() * 2**31 / 32767 + 1, 2**30))
    exact = ratios[:, None] * 2**31 / q
    errors = (abs(exact - exact.round()) * q).sum(0)
    # Simple ratios put sums on halves, which only a slope that is a little too steep rounds outwards.
    best = np.argsort(errors)
    steep = best[((exact.round() >= exact).all(0) & (errors > 0))[best]]
    for at in np.ravel([*zip(best[:CANDIDATES], steep, strict=False)]):
        if exact[:, at].max() <= 32767:
            yield int(q[at]), exact[:, at].round().astype("int64")
