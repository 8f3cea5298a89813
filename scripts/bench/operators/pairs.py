"""Pair a call of ours with its peer, and make their operands."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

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


def indices(high: int, *shape: int) -> Array:
    return np.random.default_rng(0).integers(0, high, shape)


def image_of(n: int, channels: int | None = None) -> Array:
    return draw(1, *[max(n // 8, 4)] * 2, channels or min(n // 2, 64))
