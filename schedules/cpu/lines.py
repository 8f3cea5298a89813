"""Search for float32 multiply-adds that give every step of a requantization exactly.

An int32 that starts from the bits of a float32 between 2**23 and 2**24 stays that float plus its sum, with no
conversion. A multiply-add whose result lies in the same range rounds to a whole number, which can be read from the
low bits. Its line has to cross each half between the same two sums as the staircase does. Only a slope next to
the true one can, but there are millions of starts, and each shifts the line by another fraction of a step.

One line is not enough where halves round away from zero on both sides, or where float32 holds the slope too
coarsely. Then a first line counts in small parts of a step, and a second turns parts into steps.
"""

import itertools
from typing import NamedTuple

import numpy as np

from acl_tvm.graph.staircase import Staircase
from acl_tvm.spec import Array, ceil_div

WHOLE = 2**23  # from here to twice this, float32 holds exactly the whole numbers
CENTRE = 3 * 2**22  # its low 16 bits are zero
BITS = 46  # of a fixed-point fraction, which holds any slope from LEAST_SLOPE up exactly
LEAST_SLOPE = 2.0**-22
PART_CHANGES = (0, *(sign * change for change in range(1, 25) for sign in (1, -1)))


class Lines(NamedTuple):
    """The float with the bits of sums + offsets goes through each row of slopes and addends in turn."""

    offsets: Array
    slopes: Array
    addends: Array


class Fit(NamedTuple):
    """In each channel, x gives (x + origin) * slope + addend. The slope is 0 where no line was found."""

    origin: Array
    slope: Array
    addend: Array


def lines_of(staircase: Staircase) -> Lines | None:
    """Find one exact line for every channel, or else two, if there are any."""
    reach, (low, high) = staircase.reach, staircase.bounds
    if low == high or not staircase.slopes.max() < 1:
        return None
    thresholds, values = staircase.thresholds(), np.arange(low + 1, high + 1)[:, None]
    slopes = np.broadcast_to(staircase.slopes, reach.shape[1:]).astype("float64")
    first = np.array(_fit(thresholds, reach, CENTRE + values, slopes))
    second = np.array(Fit(*np.array([[0], [1], [0]]))) * np.ones_like(first)
    two = not first[1].all()
    for change, kinked in itertools.product(PART_CHANGES, (True, False)):
        if not (rest := np.flatnonzero(first[1] == 0)).size:
            break
        # A kink is one part wide, and the fixed-point shift makes it a power of two of a step.
        parts = np.maximum(2 ** -np.frexp(slopes[rest])[1].clip(-14, 0) + change, 1)
        steps = values - staircase.zero_point
        marks = steps * parts - parts // 2 + kinked * (steps <= 0)
        ends = np.array([marks[0] - 1, marks[-1]])
        fit = _fit(marks, ends, CENTRE + values, 1 / (parts - kinked / 512))
        targets = marks + fit.origin.astype("int64")
        first[:, rest] = np.array(_fit(thresholds[:, rest], reach[:, rest], targets, slopes[rest] * parts))
        first[1, rest] *= fit.slope > 0
        second[:, rest] = fit
    return _checked(reach, [Fit(*first), Fit(*second)][: 1 + two]) if first[1].all() else None


def _checked(reach: Array, fits: list[Fit]) -> Lines | None:
    """Far sums leave the range of whole floats. They need only stay in order, and end within 16 bits."""
    anchors = np.clip(-fits[0].origin + WHOLE, *reach).astype("int64")
    offsets = (anchors + fits[0].origin).astype("float32").view("int32") - anchors
    if not ((reach + offsets > 0) & (reach + offsets < 0x7F000000)).all():
        return None
    ends = (reach + offsets).astype("int32").view("float32").astype("float64")
    for fit in fits:
        ends = ends * fit.slope + fit.addend
    slopes, addends = np.array(fits, "float32").transpose(1, 0, 2)[1:]
    return Lines(offsets.astype("uint32"), slopes, addends) if abs(ends - CENTRE).max() < 2**15 - 8 else None


def _fit(thresholds: Array, reach: Array, targets: Array, slopes: Array) -> Fit:
    """Find lines that first round to as much as each target at its threshold, as far as that is in reach."""
    # Only the sums from `first` to `last` have to be exact floats. Beyond them, the result is at a bound.
    first, last = np.maximum(thresholds[0] - 1, reach[0]), np.minimum(thresholds[-1], reach[1])
    places, spans = thresholds - first, last - first
    targets = np.broadcast_to(targets, thresholds.shape)
    bases = np.take_along_axis(targets, (places <= 0).sum(0).clip(0, len(targets) - 1)[None], 0)[0]
    halves = targets - bases - 0.5
    nearest, found = np.maximum(slopes, LEAST_SLOPE).astype("float32"), np.zeros((3, len(first)))
    for candidates in (nearest, np.nextafter(nearest, np.float32(2)), np.nextafter(nearest, np.float32(0))):
        rest = np.flatnonzero((found[1] == 0) & (spans < WHOLE) & (candidates < 1.25))
        slope, at = candidates[rest].astype("float64"), places[:, rest]
        # At `first`, the line has to lie between these. They are small, so float64 holds them exactly.
        lower = np.where(at <= spans[rest], halves[:, rest] - at * slope, -np.inf).max(0)
        upper = np.where(at > 0, halves[:, rest] - (at - 1) * slope, np.inf).min(0)
        lower = np.where(np.isinf(lower), upper - 1, lower)
        windows = np.array([slope, lower, np.minimum(upper, lower + 1)])
        for channel, window in zip(rest, (windows.T * 2.0**BITS).tolist(), strict=True):
            if line := _place(*map(int, window), int(spans[channel])):
                found[:, channel] = line[0] - first[channel], candidates[channel], line[1] + bases[channel]
    return Fit(*found)


def _place(slope: int, lower: int, upper: int, span: int) -> tuple[int, int] | None:
    """Return a start and an addend such that start * slope + addend lies between two fractions."""
    one = 1 << BITS
    room, gap = upper - lower - 2, (lower + 1 - WHOLE * slope) % one
    if room < 0:
        return None
    further = 0 if gap + room >= one else _first_multiple(slope % one, one, gap, gap + room)
    if further is None or further + span > WHOLE:
        return None
    return WHOLE + further, -(((WHOLE + further) * slope - lower - 1) // one)


def _first_multiple(step: int, modulus: int, low: int, high: int) -> int | None:
    """Return the least n for which n * step % modulus is from low to high, in the manner of Euclid."""
    if not step:
        return None if low else 0
    if (n := ceil_div(low, step)) * step <= high:
        return n
    wraps = _first_multiple(modulus % step, step, -high % step, -low % step)
    return None if wraps is None else ceil_div(low + wraps * modulus, step)
