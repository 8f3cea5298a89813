"""Compute vectors down one axis, and turn them in registers into vectors along the last."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import Tensor, reindex
from acl_tvm.schedules.cpu.elementwise import compute_output, survey_map
from acl_tvm.schedules.cpu.members import lined_up
from acl_tvm.schedules.cpu.nest import LINE_BYTES, CpuNest
from acl_tvm.schedules.cpu.survey import Survey, once_per_job, survey
from acl_tvm.schedules.cpu.walk import element_cycles, native_lanes, pieces, points, tiles
from acl_tvm.schedules.evaluation import Evaluation
from acl_tvm.schedules.registry import Declined, Job, Knobs, Schedule, register
from acl_tvm.spec import Shape

NARROW = 8  # rows up to this long are unrolled


def turned(nest: CpuNest, square: Sequence[Expr]) -> list[Expr]:
    """Transpose as many vectors as each has lanes, by swapping ever smaller blocks across the diagonal."""
    rows, count = list(square), len(square)
    for half in (count >> level for level in range(1, count.bit_length())):
        low = [lane - half + count if lane & half else lane for lane in range(count)]
        for row in (row for row in range(count) if not row & half):
            pair = rows[row], rows[row + half]
            rows[row], rows[row + half] = (
                nest.shuffle(pair, low),
                nest.shuffle(pair, [lane + half for lane in low]),
            )
    return rows


@once_per_job
def _subject(job: Job) -> tuple[Tensor, int]:
    """Return the stage to turn and the axis to compute it down: the output, or else an operand of it."""
    found = survey_map(job)
    shape = found.parts[0]
    if len(shape) < 2 or not found.scattered(-1):
        raise Declined("the operands are already contiguous along the last axis")
    for stage in lined_up(job):
        own = found if stage is job.root else _survey_within(job, stage, shape)
        axis = min(range(len(shape) - 1), key=lambda axis: (own.scattered(axis), -axis))
        if own.scattered(-1) and not own.scattered(axis):
            return stage, axis
    raise Declined("no operand is contiguous along another axis")


def _survey_within(job: Job, stage: Tensor, shape: Shape) -> Survey:
    """Survey a stage along the axes of `shape`, which are kept apart by making each a part."""

    def visit(nest: CpuNest, *parts: tuple[Sequence[Expr], Shape]) -> None:
        nest.read(stage, reindex([index for at, _ in parts for index in at], shape, stage.shape))

    return survey(job, [(extent,) for extent in shape], visit, split=False)


def _side(job: Job, stage: Tensor) -> int:
    size = np.dtype(stage.dtype).itemsize
    return max(min(job.target.cpu.vector_bytes // size, job.target.cpu.registers // 2), 2)


@register
class Transposing(Schedule):
    """Square tiles, in blocks whose cache lines are used whole on both sides."""

    name, backend, family = "transposing", "cpu", "map"

    def space(self, job: Job) -> Iterator[Knobs]:
        line = LINE_BYTES // np.dtype(_subject(job)[0].dtype).itemsize
        for rows, columns in ((1, 16), (2, 8), (4, 4), (16, 1)):
            yield {"rows": rows * line, "columns": columns * line}

    def cost(self, job: Job, knobs: Knobs) -> float:
        (stage, axis), found = _subject(job), survey_map(job)
        side, shape = _side(job, stage), found.parts[0]
        filled = math.prod(-(-extent // side) * side / extent for extent in (shape[axis], shape[-1]))
        shuffles = side.bit_length() / side / job.target.cpu.vector_pipes
        arithmetic = found.work / job.target.cpu.vector_bytes / job.target.cpu.vector_pipes
        oblong = max(knobs["rows"], knobs["columns"]) / min(knobs["rows"], knobs["columns"])
        return job.root.size * filled * (arithmetic + shuffles + 0.1) * (1 + oblong / 100)

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {"m": [4, knobs["rows"]], "n": [4, knobs["columns"]]}

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        (stage, axis), found = _subject(job), survey_map(job)
        shape, side = found.parts[0], _side(job, stage)
        others = [each for each in range(len(shape) - 1) if each != axis]
        blocks = [(shape[axis], knobs["rows"]), (shape[-1], knobs["columns"])]
        counts = [*(shape[each] for each in others), *(-(-extent // size) for extent, size in blocks)]
        for spans in pieces(job, nest, counts, self.cost(job, knobs)):
            for *outer, down, across in points(nest, spans):
                tall, wide = (
                    (at * size, at * size + size) for at, (_, size) in zip((down, across), blocks, strict=True)
                )
                for top, rows in tiles(nest, found.cuts[axis], side, tall):
                    for left, columns in tiles(nest, found.cuts[-1], side, wide):
                        corner = [*outer[:axis], top, *outer[axis:], left]
                        self._tile(nest, stage, shape, axis, corner, rows, columns, side)

    @staticmethod
    def _tile(
        nest: CpuNest,
        stage: Tensor,
        shape: Shape,
        axis: int,
        corner: list[Expr],
        rows: int,
        columns: int,
        side: int,
    ) -> None:
        def place(row: Expr, column: Expr) -> list[Expr]:
            return [*corner[:axis], corner[axis] + row, *corner[axis + 1 : -1], corner[-1] + column]

        down, across = nest.lanes(rows, side), nest.lanes(columns, side)
        square = [
            nest.read(stage, reindex(place(down.index, column), shape, stage.shape), down)
            for column in range(columns)
        ]
        for row, value in enumerate(turned(nest, square + square[-1:] * (side - columns))[:rows]):
            at = place(row, across.index)
            with nest.providing({stage: value}):
                nest.write(nest.output, at, compute_output(nest, at, shape, across), across, shape)


@register
class Interleaving(Schedule):
    """For short rows, such as a pixel's channels: the lanes hold several rows, and the columns are unrolled."""

    name, backend, family = "interleaving", "cpu", "map"

    def survey(self, job: Job) -> Survey:
        return survey_map(job)

    def space(self, job: Job) -> Iterator[Knobs]:
        found = self.survey(job)
        shape = [extent for part in found.parts for extent in part]
        if len(shape) < 2 or shape[-1] > NARROW:
            raise Declined(f"it is for rows of up to {NARROW} elements")
        yield {"lanes": max(native_lanes(job, found), 16 // found.narrowest)}

    def cost(self, job: Job, knobs: Knobs) -> float:
        return job.root.size * (element_cycles(job, self.survey(job), -2, knobs["lanes"]) + 1 / knobs["lanes"])

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {"m": [knobs["lanes"]]}

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        found, width = self.survey(job), knobs["lanes"]
        shape = tuple(extent for part in found.parts for extent in part)
        length, units = shape[-1], [1] * (len(shape) - 2) + [width]
        for *outer, span in pieces(job, nest, shape[:-1], self.cost(job, knobs), units):
            for at in points(nest, outer):
                for top, rows in tiles(nest, found.cuts[-2], width, span):
                    down, flat = nest.lanes(rows), nest.lanes(rows * length)
                    shared = Evaluation(nest, down)  # so that what the columns have in common is computed once
                    places = (reindex([*at, top + down.index, n], shape, job.root.shape) for n in range(length))
                    columns = [shared.spread(shared.read(job.root, shared.indices(place))) for place in places]
                    picks = [lane % length * down.count + lane // length for lane in range(flat.valid)]
                    value = nest.shuffle(columns, picks)
                    nest.write(job.root, [*at, top, flat.index], value, flat, shape)
