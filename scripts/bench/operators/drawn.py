"""The common operators on a tensor whose rank, extents, type and axes are drawn at random."""

import math
import random
from functools import partial

import numpy as np

from bench.cases import draw
from bench.operators.pairs import Pair, alike, indices

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 100)
TYPES = ("float32", "float32", "uint8", "int16", "int32")


def _shape(chance: random.Random) -> list[int]:
    """Up to four short axes, and one that brings the size to between 20,000 and a million."""
    size, shape = int(20_000 * 50 ** chance.random()), chance.choices(EXTENTS, k=chance.randint(0, 4))
    while 4 * math.prod(shape) > size:
        shape.pop()
    shape.insert(chance.randint(0, len(shape)), size // math.prod(shape))
    return shape


def pairs(chance: random.Random) -> list[Pair]:
    x = draw(*_shape(chance), dtype=chance.choice(TYPES))
    order, axis = chance.sample(range(x.ndim), x.ndim), chance.randrange(x.ndim)
    axes = tuple(sorted(order[: chance.randint(1, x.ndim)]))
    other = draw(*(chance.choice((1, extent)) for extent in x.shape), dtype=x.dtype.name, seed=1)
    widths = [(chance.randint(0, 2), 1) if each in axes[:2] else (0, 0) for each in range(x.ndim)]
    rows, along, over = indices(x.shape[axis], x.shape[axis]), f"axis {axis}", f"axes {axes}"
    return [
        alike("cast", lambda x: x.astype("float32"), x, dtype="float32"),
        alike("maximum", np.maximum, x, other, note=f"with {other.shape}"),
        alike("sum", partial(np.sum, axis=axes), x, axis=axes, note=over),
        alike("max", partial(np.max, axis=axes), x, axis=axes, note=over),
        alike("argmax", partial(np.argmax, axis=axis), x, axis=axis, note=along),
        alike("transpose", lambda x: x.transpose(order).copy(), x, axes=order, note=str(order)),
        alike("reverse", lambda x: np.flip(x, axes).copy(), x, axis=axes, note=over),
        alike("pad", partial(np.pad, pad_width=widths), x, pad_width=widths, note=str(widths)),
        alike("concatenate", lambda *xs: np.concatenate(xs, axis), x, x, axis=axis, note=along),
        alike("gather", partial(np.take, axis=axis), x, rows, axis=axis, note=along),
    ]
