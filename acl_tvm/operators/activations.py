"""Activations, alone and fused into products and convolutions."""

import math
from typing import Any

from tvm import tirx

from acl_tvm.errors import one_of
from acl_tvm.graph.primitives import Expr

CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def bounds_of(activation: Any) -> tuple[float, float] | None:
    """Check an `activation=` argument. Return its (low, high) if it only clamps, as None does."""
    one_of("activation", activation, CLAMPS)
    return CLAMPS[activation]


def activate(x: Expr, activation: Any) -> Expr:
    """Apply an `activation=` argument to a float32."""
    low, high = bounds_of(activation) or CLAMPS[None]
    x = x if low == -math.inf else tirx.max(x, low)
    return x if high == math.inf else tirx.min(x, high)
