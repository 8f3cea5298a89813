"""How the GEMM micro-kernel gets its operands: from where they lie, or from packed panels."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from acl_tvm.graph.primitives import Expr, dtype_of, lanes_of
from acl_tvm.schedules.cpu.nest import CpuNest
from acl_tvm.schedules.cpu.units import Unit
from acl_tvm.schedules.evaluation import Lanes

# An operand's elements at (p, k), where p is a row of the lhs or a column of the rhs; either may hold the lanes.
Elements: TypeAlias = Callable[[Expr, Expr, Lanes], Expr]
# For `count` values of k from a first one: each step's (vector, position in it) for each group of rows.
Lhs: TypeAlias = Callable[[Expr, int], Iterator[Callable[[int], tuple[Expr, int]]]]
# For the step at k, of which so many values exist: the vector for one register of sums.
Rhs: TypeAlias = Callable[[Expr, int, int], Expr]


def exactly(nest: CpuNest, read: Callable[[Lanes], Expr], valid: int, count: int) -> Expr:
    """Read `valid` lanes into a vector of `count`, with zeros in the rest."""
    return nest.concatenate([nest.concatenate([read(nest.lanes(valid))], valid)], count)


def interleave(nest: CpuNest, vectors: Sequence[Expr], group: int) -> list[Expr]:
    """Transpose a power of two of vectors, moving `group` lanes as one, in rounds that map to zip1 and zip2."""
    vectors, count = list(vectors), lanes_of(vectors[0])
    zipped = [
        side * count + start + lane
        for start in range(0, count, group)
        for side in (0, 1)
        for lane in range(group)
    ]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :], strict=True)
        vectors = [nest.shuffle(pair, zipped[half : half + count]) for pair in pairs for half in (0, count)]
    return vectors


def along_k(nest: CpuNest, elements: Elements, rows: int, k: Expr, count: int, span: int) -> list[Expr]:
    """Read `count` values from k on out of each row, as vectors of `span` lanes."""
    return [
        exactly(nest, lambda lanes, p=p: elements(p, k + lanes.index, lanes), count, span) for p in range(rows)
    ]  # type: ignore[misc]


def transposed(nest: CpuNest, vectors: Sequence[Expr], depth: int) -> list[list[Expr]]:
    """Turn rows of several steps each into, for each step, vectors of several rows each. Spare rows are zero."""
    steps = lanes_of(vectors[0]) // depth
    rows = [*vectors, *[nest.fill(0, dtype_of(vectors[0]), steps * depth)] * (-len(vectors) % steps)]
    squares = [interleave(nest, rows[first : first + steps], depth) for first in range(0, len(rows), steps)]
    return [[square[step] for square in squares] for step in range(steps)]


def along_p(
    nest: CpuNest, elements: Elements, first: Expr, valid: int, count: int, k: Expr, present: int, depth: int
) -> list[Expr]:
    """Read one step of `count` neighbours in p, as `depth` vectors in packed order: p by p, k fastest."""
    rows = [
        exactly(nest, lambda lanes, q=q: elements(first + lanes.index, k + q, lanes), valid, count)
        for q in range(present)
    ]  # type: ignore[misc]
    return interleave(nest, [*rows, *[nest.fill(0, dtype_of(rows[0]), count)] * (depth - present)], 1)


def lhs_in_rows(nest: CpuNest, unit: Unit, elements: Elements, rows: int, span: int) -> Lhs:
    """Read each row where it lies, `span` values of k at a time."""

    def steps(first: Expr, count: int) -> Iterator[Callable[[int], tuple[Expr, int]]]:
        for k in range(0, count, span):
            present = min(span, count - k)
            if span == unit.depth and unit.rows == 1:  # a broadcast load, just before its use
                yield lambda row: (
                    along_k(nest, lambda _, at, lanes: elements(row, at, lanes), 1, first + k, present, span)[
                        0
                    ],
                    0,
                )  # noqa: B023
                continue
            vectors = along_k(nest, elements, rows, first + k, present, span)
            pairs = transposed(nest, vectors, unit.depth) if unit.rows == 2 else []
            for step in range(-(-present // unit.depth)):
                yield lambda group: (pairs[step][group], 0) if pairs else (vectors[group], step)  # noqa: B023

    return steps


def lhs_in_panel(nest: CpuNest, unit: Unit, panel: Callable[[Expr, Expr, Lanes], Expr]) -> Lhs:
    """Read a panel of [step][row][depth], by (step, position in the step)."""
    lanes, groups = nest.lanes(unit.steps * unit.depth), unit.steps // unit.rows

    def steps(first: Expr, count: int) -> Iterator[Callable[[int], tuple[Expr, int]]]:
        for k in range(0, count, unit.depth):
            step = (first + k) // unit.depth
            yield lambda group: (
                panel(step, group // groups * lanes.count + lanes.index, lanes),
                group % groups,
            )  # noqa: B023

    return steps


def rhs_in_place(nest: CpuNest, unit: Unit, elements: Elements, columns: int) -> Rhs:
    """Read an rhs whose columns are neighbours in memory, and interleave its rows in registers."""
    each = unit.lanes // unit.rows
    count = max(each, unit.vector_bytes // unit.operand_bytes) if unit.depth > 1 else each

    def vector(k: Expr, present: int, register: int) -> Expr:
        first = register * each // count * count
        valid = max(min(count, columns - first), 1)
        return along_p(nest, elements, min(first, columns - 1), valid, count, k, present, unit.depth)[
            register * each % count // each
        ]

    return vector


def rhs_in_panel(nest: CpuNest, unit: Unit, panel: Callable[[Expr, Expr, Lanes], Expr]) -> Rhs:
    """Read a panel of [step][column][depth], by (step, position in the step)."""
    lanes = nest.lanes(unit.lanes // unit.rows * unit.depth)
    return lambda k, _, register: panel(k // unit.depth, register * lanes.count + lanes.index, lanes)
