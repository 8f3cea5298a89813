"""Winograd convolution in one kernel: a block of tiles stays in cache from one transform to the other."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import inside, unravel
from acl_tvm.schedules import winograd
from acl_tvm.schedules.cpu import operands
from acl_tvm.schedules.cpu.nest import THREAD_CYCLES, CpuNest
from acl_tvm.schedules.cpu.packing import panels
from acl_tvm.schedules.cpu.plan import FROM_L2, FROM_MEMORY, Plan, Problem, ceil_div
from acl_tvm.schedules.cpu.tile import Tile
from acl_tvm.schedules.cpu.units import FMLA, converted
from acl_tvm.schedules.evaluation import Lanes
from acl_tvm.schedules.registry import Job, Knobs, Schedule, matching, register
from acl_tvm.schedules.statements import as_index
from acl_tvm.spec import Spec

BLOCKS = {"row_block": (0, 1, 2, 3, 4, 6, 8, 16), "column_block": (0, 1, 2, 4, 8, 16)}
SPACER = 16  # floats between the cells of a tile in scratch, which would otherwise share cache sets


@dataclass
class Layout:
    """The products of one convolution: one for each cell of a tile, with a row for each tile."""

    job: Job
    knobs: Knobs

    def __post_init__(self) -> None:
        convolution = self.job.pattern
        transforms = winograd.transforms(convolution, self.knobs["tile"])
        assert transforms
        self.down, self.across = transforms
        self.cells = self.down.cells * self.across.cells
        self.groups, depth, self.outputs = convolution.rhs.shape
        self.channels = depth // (self.down.taps * self.across.taps)
        self.grid = (
            convolution.image.shape[0],
            ceil_div(convolution.down.outputs, self.down.outputs),
            ceil_div(convolution.across.outputs, self.across.outputs),
        )

    @cached_property
    def plan(self) -> Plan:
        cpu, tiles = self.job.target.cpu, math.prod(self.grid)
        problem = Problem(cpu, self.groups, tiles, self.outputs, self.channels, epilogue=0.5)
        settings = {knob: value for knob, value in self.knobs.items() if knob != "tile"}
        return Plan(problem, replace(FMLA, vector_bytes=cpu.vector_bytes), "in_place", "packed", **settings)

    def cycles(self) -> float:
        plan, cpu, tiles = self.plan, self.job.target.cpu, self.plan.problem.length
        each = self.cells * (6 / cpu.vector_pipes + 1) * tiles * self.groups
        inputs, outputs = (
            ceil_div(self.channels, plan.unit.lanes) * plan.column_blocks,
            ceil_div(self.outputs, plan.unit.lanes),
        )
        work = self.cells * plan.arithmetic() + each * (inputs + outputs)
        weights = self.cells * self.channels * self.outputs * 4
        if not self.job.pattern.rhs.constant:
            work += self.groups * weights * 0.8
        rows, columns = plan.block_rows * plan.rows, plan.block_panels * plan.columns
        scratch = self.cells * rows * (self.channels + columns) * 4
        passes = plan.row_blocks if weights + scratch > cpu.l2_bytes * 0.4 else 1
        moved = 2 * scratch * plan.tasks * min(1, scratch / cpu.l2_bytes) ** 2 * (scratch > cpu.l2_bytes * 0.3)
        work += (
            moved + weights * self.groups * passes
        ) * FROM_MEMORY + weights * self.groups * plan.row_blocks * FROM_L2
        operands = sum(x.spec.nbytes for x in (self.job.pattern.image, self.job.pattern.rhs, self.job.root))
        work += 10 * max(0, scratch * plan.threads - max(operands, cpu.l1_bytes))
        return (
            work
            if plan.threads == 1
            else work * (ceil_div(plan.tasks, plan.threads) + 0.1) / plan.tasks + THREAD_CYCLES
        )


@register
class Winograd(Schedule):
    """Knobs: the outputs along one side of a `tile`, and the register tile and blocks of its products."""

    name, backend, family = "winograd", "cpu", "convolution"
    tolerance = winograd.TOLERANCE

    def space(self, job: Job) -> Iterator[Knobs]:
        return ({**tile, **block} for tile in self._tiles(job) for block in self._blocks(job))

    def shortlist(self, job: Job, fixed: Knobs) -> Iterator[Knobs]:
        blocking = {knob: value for knob, value in fixed.items() if knob in (*BLOCKS, "threads")}
        tiles = matching(self._tiles(job), {knob: fixed[knob] for knob in fixed if knob not in blocking})
        for _, alike in itertools.groupby(tiles, lambda knobs: knobs["tile"]):
            for tile in sorted(alike, key=lambda knobs: Layout(job, knobs).plan.arithmetic())[:2]:
                yield from ({**tile, **block} for block in matching(self._blocks(job), blocking))

    def cost(self, job: Job, knobs: Knobs) -> float:
        return Layout(job, knobs).cycles()

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {
            "y": [knobs["tile"]],
            "x": [knobs["tile"], knobs["tile"] * knobs["rows"]],
            "n": [4, knobs["columns"]],
            "c": [4],
        }

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        kernel = Kernel(job, knobs, nest)
        kernel.emit()
        nest.notes.append(
            f"tiles of {kernel.down.outputs}x{kernel.across.outputs} outputs in {kernel.cells} products"
        )

    def _tiles(self, job: Job) -> list[Knobs]:
        winograd.check(job.pattern)
        lanes = job.target.cpu.vector_bytes // 4
        tiles = [
            {"tile": tile, "rows": rows, "columns": vectors * lanes}
            for tile, rows, vectors in itertools.product(range(2, 7), range(1, 9), range(1, 7))
            if winograd.transforms(job.pattern, tile)
        ]
        return [tile for tile in tiles if Layout(job, tile).plan.registers <= job.target.cpu.registers]

    def _blocks(self, job: Job) -> list[Knobs]:
        values = {**BLOCKS, "threads": sorted({1, job.threads})}
        return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


@dataclass
class Kernel(Layout):
    nest: CpuNest

    def emit(self) -> None:
        nest, plan = self.nest, self.plan
        self.weights = panels(winograd.filters(self.job.pattern, self.down, self.across), plan.columns, 1)
        self.rows, self.width = plan.block_rows * plan.rows, plan.block_panels * plan.columns
        self.inputs = nest.scratch(Spec((self.cells, self.rows * self.channels + SPACER)))
        self.products = nest.scratch(Spec((self.cells, self.rows * self.width + SPACER)))
        for task in nest.tasks(plan.tasks, plan.threads):
            group, column_block, row_block = map(
                nest.let, unravel(task, (self.groups, plan.column_blocks, plan.row_blocks))
            )
            for slot, place in self._tiles(row_block):
                self._transform_input(group, slot, *place)
            for cell in nest.loop(self.cells, name="cell"):
                for panel, n, columns in nest.block_of_tiles(
                    column_block, plan.block_panels, self.outputs, plan.columns
                ):
                    for row, _, rows in nest.block_of_tiles(
                        row_block, plan.block_rows, plan.problem.length, plan.rows
                    ):
                        self._multiply(
                            group * self.cells + cell, cell, row * plan.rows, rows, panel, n, columns
                        )
            for slot, place in self._tiles(row_block):
                lanes = plan.unit.lanes
                for vector, n, valid in nest.block_of_tiles(
                    column_block, self.width // lanes, self.outputs, lanes
                ):
                    self._transform_output(
                        group, slot * self.width + vector * lanes, n, nest.lanes(valid), *place
                    )

    def _tiles(self, row_block: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        """Loop over a block's tiles. Yields each one's number in the block, and its batch and first output."""
        for slot, tile, _ in self.nest.block_of_tiles(row_block, self.rows, self.plan.problem.length, 1):
            batch, y, x = map(self.nest.let, unravel(tile, self.grid))
            yield slot, (batch, y * self.down.outputs, x * self.across.outputs)

    def _transform_input(self, group: Expr, slot: Expr, batch: Expr, y: Expr, x: Expr) -> None:
        nest, convolution = self.nest, self.job.pattern
        height, width = convolution.image.shape[1:3]
        top, left = y - convolution.down.before, x - convolution.across.before
        real = converted(convolution.image, "float32")
        for whole in nest.branch(
            inside((top, left), (height - self.down.cells + 1, width - self.across.cells + 1))
        ):
            for first, valid in nest.tiles(self.channels, self.plan.unit.lanes):
                lanes = nest.lanes(valid)

                def cell(i: int, j: int) -> Expr:
                    channel, at = group * self.channels + first + lanes.index, (top + i, left + j)
                    if whole:
                        return nest.read(real, (batch, *at, channel), lanes)
                    nearest = [
                        nest.let(tirx.max(tirx.min(as_index(index), extent - 1), 0))
                        for index, extent in zip(at, (height, width), strict=True)
                    ]
                    return nest.masked(
                        nest.read(real, (batch, *nearest, channel), lanes), inside(at, (height, width))
                    )

                for i, j, value in self._both_ways(self.down.input, self.across.input, cell, lanes):
                    nest.write(
                        self.inputs,
                        (i * self.across.cells + j, slot * self.channels + first + lanes.index),
                        value,
                        lanes,
                    )

    def _multiply(self, z: Expr, cell: Expr, row: Expr, rows: int, panel: Expr, n: Expr, columns: int) -> None:
        nest, plan = self.nest, self.plan
        tile = Tile(nest, plan.unit, rows, columns)
        lhs = operands.lhs_in_rows(
            nest,
            plan.unit,
            lambda p, k, lanes: nest.read(self.inputs, (cell, (row + p) * self.channels + k), lanes),
            rows,
            plan.span,
        )
        rhs = operands.rhs_in_panel(
            nest,
            plan.unit,
            lambda step, at, lanes: nest.read(self.weights, (z, n // plan.columns, 0, step, at), lanes),
        )
        for k, count in nest.tiles(self.channels, plan.chunk):
            tile.multiply(lhs, rhs, k, count)
        for p, column, value, lanes in tile.results("float32"):
            nest.write(
                self.products, (cell, (row + p) * self.width + panel * plan.columns + column), value, lanes
            )

    def _transform_output(
        self, group: Expr, position: Expr, n: Expr, lanes: Lanes, batch: Expr, y: Expr, x: Expr
    ) -> None:
        nest, convolution = self.nest, self.job.pattern
        height, width = convolution.down.outputs, convolution.across.outputs

        def product(i: int, j: int) -> Expr:
            return nest.read(self.products, (i * self.across.cells + j, position + lanes.index), lanes)

        bias = (
            None if convolution.bias is None else nest.read(convolution.bias, (group, n + lanes.index), lanes)
        )
        for i, j, value in self._both_ways(self.down.output, self.across.output, product, lanes):
            for _ in nest.when(inside((y + i, x + j), (height, width))):
                total = value if bias is None else nest.operate(tirx.Add, value, bias)
                nest.finish(
                    self.job.anchor,
                    (group, (batch * height + y + i) * width + x + j, n + lanes.index),
                    total,
                    lanes,
                )

    def _both_ways(
        self,
        down: Callable[[Sequence[Expr]], list[Expr]],
        across: Callable[[Sequence[Expr]], list[Expr]],
        cell: Callable[[int, int], Expr],
        lanes: Lanes,
    ) -> Iterator[tuple[int, int, Expr]]:
        """Transform a tile's columns and then its rows."""
        nest = self.nest
        columns = [
            nest.apply(down, [cell(i, j) for i in range(self.down.cells)], lanes)
            for j in range(self.across.cells)
        ]
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(nest.apply(across, row, lanes)):
                yield i, j, value
