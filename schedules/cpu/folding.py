"""Fold the terms of a reduction, in an order that keeps long float sums accurate."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from tvm import tirx

from acl_tvm.graph.primitives import Expr, dtype_of, lanes_of
from acl_tvm.graph.tensor import Tensor, reindex
from acl_tvm.schedules.cpu.nest import CpuNest
from acl_tvm.schedules.cpu.survey import Cuts
from acl_tvm.schedules.evaluation import Evaluation, Lanes, scope_of
from acl_tvm.schedules.nest import Nest
from acl_tvm.schedules.statements import as_index
from acl_tvm.spec import Shape

RUN = 64  # so many steps are summed apart before they join a total, and so many of those before the next
Totals: TypeAlias = list[Expr]  # one vector, or several for a reduction of tuples
Step: TypeAlias = Callable[[Totals, Expr], Totals]
Prepare: TypeAlias = Callable[[Expr, Lanes], AbstractContextManager[None]]


class Fold:
    """One reduction at the output indices `at`, whose terms are numbered as in `shape`."""

    def __init__(self, nest: Nest, stage: Tensor, at: Sequence[Expr], lanes: Lanes, shape: Shape) -> None:
        self.nest, self.stage, self.lanes, self.shape = nest, stage, lanes, shape
        self._evaluation = Evaluation(nest, lanes)
        self._at = self._evaluation.indices(at)
        body = stage.body
        self.rounds = isinstance(body.combiner.result[0], tirx.Add) and dtype_of(body.source[0]) == "float32"

    def identity(self) -> Totals:
        return self._evaluation.start(self.stage, self._at, identity=True)

    def term(self, where: Sequence[Expr]) -> Totals:
        body, evaluation = self.stage.body, self._evaluation
        scope = scope_of(
            [*self.stage.axes, *(axis.var for axis in body.axis)], [*self._at, *self._where(where)]
        )
        return [evaluation.spread(evaluation.evaluate(source, scope)) for source in body.source]

    def step(self, totals: Totals, where: Sequence[Expr]) -> Totals:
        return self._evaluation.step(self.stage, totals, self._at, self._where(where))

    def combine(self, *parts: Totals) -> Totals:
        """Merge partial results as a tree, which is short and which neighbouring windows can share."""
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return self._evaluation.combine(self.stage, self.combine(*parts[:half]), self.combine(*parts[half:]))

    def result(self, totals: Totals) -> Expr:
        if len(self.stage.body.init):
            totals = self.combine(self._evaluation.start(self.stage, self._at), totals)
        return totals[self.stage.body.value_index]

    def unrolled(self, outer: Sequence[Expr] = (), mirrored: tuple[int, int] = (0, 0)) -> Totals:
        """Fold all terms from the indices `outer` on: each column of the window, and then the columns.

        Where one window is `mirrored` (down, across) and its neighbour is not, both begin with what they share.
        """
        *down, across = self.shape[len(outer) :]
        rows = list(itertools.product(*map(range, down)))[:: -1 if mirrored[0] else 1]
        columns = range(across)[:: -1 if mirrored[1] else 1]
        return self.combine(*(self.combine(*(self.term([*outer, *row, n]) for row in rows)) for n in columns))

    def loop(self, totals: Totals, count: int, step: Step) -> Totals:
        """Apply a step for each index below `count`."""
        levels = math.ceil(math.log(count, RUN) - 1e-9) if self.rounds and count > 2 * RUN else 1
        return self._loop(totals, 0, count, step, math.ceil(count ** (1 / levels)), levels)

    def nested(
        self, totals: Totals, extents: Sequence[int], inner: Callable[[Totals, list[Expr]], Totals]
    ) -> Totals:
        """Apply `inner` at each index into `extents`."""
        if math.prod(extents) == 1:
            return inner(totals, [0] * len(extents))

        def step(totals: Totals, index: Expr) -> Totals:
            return self._apart(
                totals, lambda part: self.nested(part, extents[1:], lambda t, at: inner(t, [index, *at]))
            )

        return self.loop(totals, extents[0], step)

    def _apart(self, totals: Totals, steps: Callable[[Totals], Totals]) -> Totals:
        if not self.rounds:
            return steps(totals)
        return self.combine(totals, steps([self.nest.fill(-0.0, "float32", self.lanes.count)]))  # -0 + x is x

    def _loop(self, totals: Totals, start: Expr, stop: Expr, step: Step, run: int, levels: int) -> Totals:
        nest, size = self.nest, run ** (levels - 1)
        registers = [nest.register(total) for total in totals]
        for index in (
            nest.loop(stop, start, "k") if levels == 1 else nest.loop((stop - start + size - 1) // size)
        ):
            totals = [register.get() for register in registers]
            if levels == 1:
                totals = step(totals, index)
            else:
                first = nest.let(start + index * size)
                last = nest.let(tirx.min(as_index(first + size), stop))
                totals = self._apart(totals, lambda part: self._loop(part, first, last, step, run, levels - 1))
            for register, total in zip(registers, totals, strict=True):
                register.set(total)
        return [register.get() for register in registers]

    def _where(self, where: Sequence[Expr]) -> list[Expr]:
        return self._evaluation.indices(reindex(where, self.shape, self.stage.reduction or ()))


def fold_along(
    nest: CpuNest,
    stage: Tensor,
    at: Sequence[Expr],
    shape: Shape,
    cuts: Cuts,
    width: int,
    prepare: Prepare = lambda index, lanes: nullcontext(),
) -> Expr:
    """Compute one output, with the lanes along the last axis of the terms. `prepare` surrounds each vector."""
    width = min(
        width, 1 << (max(stop - start for start, stop in itertools.pairwise(cuts)) or 1).bit_length() - 1
    )
    whole = Fold(nest, stage, at, nest.lanes(width), shape)

    def run(totals: Totals, outer: list[Expr]) -> Totals:
        for low, high in itertools.pairwise(cuts):
            count, left = divmod(high - low, width)

            def step(totals: Totals, vector: Expr, low: int = low) -> Totals:
                with prepare(index := low + vector * width + whole.lanes.index, whole.lanes):
                    return whole.step(totals, [*outer, index])

            totals = whole.loop(totals, count, step)
            if left:
                lanes = nest.lanes(left, width)
                with prepare(index := high - left + lanes.index, lanes):
                    terms = Fold(nest, stage, at, lanes, shape).term([*outer, index])
                totals = _blended(nest, whole.combine(totals, terms), totals, left)
        return totals

    totals = whole.nested(whole.identity(), shape[:-1], run)
    while (half := lanes_of(totals[0]) // 2) > 0:
        totals = whole.combine(
            *([nest.shuffle([t], range(low, low + half)) for t in totals] for low in (0, half))
        )
    return Fold(nest, stage, at, nest.scalar, shape).result(totals)


def _blended(nest: CpuNest, first: Totals, rest: Totals, valid: int) -> Totals:
    count = lanes_of(first[0])
    picks = [lane + count * (lane >= valid) for lane in range(count)]
    return [nest.shuffle(pair, picks) for pair in zip(first, rest, strict=True)]
