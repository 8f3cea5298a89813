"""A product with its vectors along K, for a narrow result or an rhs that arrives transposed."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tvm import tirx

from acl_tvm.graph.primitives import Expr, lanes_of
from acl_tvm.graph.tensor import Tensor, compute, unravel
from acl_tvm.schedules.cpu.nest import THREAD_CYCLES, CpuNest, threads_for
from acl_tvm.schedules.cpu.operands import along_k
from acl_tvm.schedules.cpu.plan import FROM_L2, FROM_MEMORY
from acl_tvm.schedules.cpu.units import Unit, converted, units_for
from acl_tvm.schedules.offsets import offsets
from acl_tvm.schedules.probe import stride
from acl_tvm.schedules.registry import Job, Knobs, Schedule, register
from acl_tvm.spec import ceil_div

TILES = ((1, 1), (1, 4), (1, 8), (2, 4), (3, 4), (4, 4), (4, 1), (8, 1), (4, 2), (8, 2), (4, 3))
ACCUMULATORS = 8  # enough to hide the latency of a multiply-add; a smaller tile splits K among several


@register
class Dot(Schedule):
    """Each sum has a register of its own, whose lanes are added up at the end. Knobs: `rows` and `columns`."""

    name, backend, family = "dot", "cpu", "product"

    def space(self, job: Job) -> Iterator[Knobs]:
        fitting = (tile for tile in TILES if tile[0] * tile[1] + min(tile) + 2 <= job.target.cpu.registers)
        return ({"rows": rows, "columns": columns} for rows, columns in fitting)

    def cost(self, job: Job, knobs: Knobs) -> float:
        cycles = self._work(job, knobs)
        return cycles if threads_for(job, cycles) == 1 else cycles / job.threads + THREAD_CYCLES

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {"m": [knobs["rows"]], "n": [knobs["columns"]], "k": [4, 16, 64]}

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        unit, product, (multis, height, width) = _unit(job), job.pattern, job.anchor.shape
        lhs = converted(_along_k(job, product.lhs), unit.lhs)
        rhs = converted(_along_k(job, _transposed(product.rhs)), unit.rhs, centred=True)
        terms = offsets(product, lhs.spec.zero_point, rhs.spec.zero_point)
        # The larger operand goes by once, and the smaller stays in cache.
        tall, axes = height >= width, [(height, knobs["rows"]), (width, knobs["columns"])]
        (outer, outer_size), inner_axis = axes if tall else axes[::-1]
        for task in nest.tasks(multis * ceil_div(outer, outer_size), threads_for(job, self._work(job, knobs))):
            z, index = map(nest.let, unravel(task, (multis, ceil_div(outer, outer_size))))
            for first in nest.tile(index, outer, outer_size):
                for second in nest.tiles(*inner_axis):
                    (m, rows), (n, columns) = (first, second) if tall else (second, first)
                    sums = _sums(nest, unit, (lhs, m, rows), (rhs, n, columns), z)
                    _finish(job, nest, sums, terms, z, m, n)

    def _work(self, job: Job, knobs: Knobs) -> float:
        unit, cpu, (multis, height, width) = _unit(job), job.target.cpu, job.anchor.shape
        lhs, rhs, rows, columns = (
            job.pattern.lhs,
            job.pattern.rhs,
            min(knobs["rows"], height),
            min(knobs["columns"], width),
        )
        loads = (rows + columns) * (1 + (lhs.dtype != unit.lhs))
        turn = max(
            rows * columns / cpu.vector_pipes,
            loads / cpu.load_pipes,
            (rows * columns + loads + 2) / cpu.issue_width,
        )
        tile = turn * 1.05 * ceil_div(lhs.shape[2], unit.lanes * unit.depth) + 3 * (rows * columns + 6)
        cycles = tile * multis * ceil_div(height, rows) * ceil_div(width, columns)
        small, large = sorted((lhs.spec.nbytes, rhs.spec.nbytes))
        again = small * max(height / rows, width / columns)
        cycles += large * (FROM_L2 + FROM_MEMORY) + again * (
            FROM_L2 * (small > cpu.l1_bytes / 2) + FROM_MEMORY * (small > cpu.l2_bytes / 2)
        )
        return cycles + sum(
            x.size for x in (lhs, _transposed(rhs)) if not x.constant and stride(job, x, 2) != 1
        )


def _unit(job: Job) -> Unit:
    offers = units_for(job.target.cpu, job.pattern.lhs.dtype, job.pattern.rhs.dtype, fast_math=False).values()
    return [unit for unit in offers if isinstance(unit, Unit) and unit.rows == 1 and "sve" not in unit.needs][
        -1
    ]


def _transposed(rhs: Tensor) -> Tensor:
    multis, depth, width = rhs.shape
    return compute(rhs.spec.reshaped((multis, width, depth)), lambda z, n, k: rhs(z, k, n))


def _along_k(job: Job, operand: Tensor) -> Tensor:
    return operand if stride(job, operand, 2) == 1 else compute(operand.spec, operand).store()


def _sums(
    nest: CpuNest, unit: Unit, left: tuple[Tensor, Expr, int], right: tuple[Tensor, Expr, int], z: Expr
) -> list[list[Expr]]:
    """Return a vector of partial sums for each row and column of a tile."""
    cells, span = list(itertools.product(range(left[2]), range(right[2]))), unit.lanes * unit.depth
    ways = max(1, min(ACCUMULATORS // len(cells), left[0].shape[2] // span))
    sums = [{cell: nest.register(nest.fill(0, unit.sums, unit.lanes)) for cell in cells} for _ in range(ways)]

    def vectors(operand: Tensor, first: Expr, count: int, k: Expr, present: int) -> list[Expr]:
        return along_k(
            nest, lambda p, at, lanes: nest.read(operand, (z, first + p, at), lanes), count, k, present, span
        )

    for k, count in nest.tiles(left[0].shape[2], ways * span):
        for way, at in zip(sums, range(0, count, span), strict=False):
            a, b = (vectors(*side, k + at, min(span, count - at)) for side in (left, right))
            for (row, column), total in way.items():
                total.set(unit.multiply(nest, total.get(), b[column], a[row], None))
    totals = {cell: sums[0][cell].get() for cell in cells}
    for way, cell in itertools.product(sums[1:], cells):
        totals[cell] = nest.operate(tirx.Add, totals[cell], way[cell].get())
    return [[totals[row, column] for column in range(right[2])] for row in range(left[2])]


def _finish(
    job: Job, nest: CpuNest, sums: list[list[Expr]], terms: Sequence[Tensor | None], z: Expr, m: Expr, n: Expr
) -> None:
    """Add up each register's lanes, into vectors along the tile's longer side."""
    across, count = len(sums[0]) >= len(sums), lanes_of(sums[0][0])
    for line, vectors in enumerate(sums if across else zip(*sums, strict=True)):
        for first in range(0, len(vectors), count):
            group, lanes = (
                list(vectors[first : first + count]),
                nest.lanes(min(count, len(vectors) - first), count),
            )
            for _ in range(count.bit_length() - 1):  # NEON's pairwise add
                pairs = [(group[at], group[min(at + 1, len(group) - 1)]) for at in range(0, len(group), 2)]
                group = [
                    nest.operate(tirx.Add, *(nest.shuffle(pair, range(odd, 2 * count, 2)) for odd in (0, 1)))
                    for pair in pairs
                ]
            row, column = (m + line, n + first + lanes.index) if across else (m + first + lanes.index, n + line)
            value = group[0]
            for term, index in zip(terms, (column, row), strict=True):
                value = (
                    value if term is None else nest.operate(tirx.Add, value, nest.read(term, (z, index), lanes))
                )
            nest.finish(job.anchor, (z, row, column), value, lanes)
