"""Any map, a vector of outputs at a time along the last axis."""

import math
from collections.abc import Iterator, Mapping, Sequence

from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import reindex
from acl_tvm.schedules.cpu.nest import CpuNest
from acl_tvm.schedules.cpu.survey import Cuts, Survey, longest, once_per_job, survey
from acl_tvm.schedules.cpu.walk import element_cycles, interior, native_lanes, pieces, points, vectors, widths
from acl_tvm.schedules.evaluation import Lanes
from acl_tvm.schedules.nest import Nest
from acl_tvm.schedules.registry import Job, Knobs, Schedule, register
from acl_tvm.spec import Shape

PERIOD_REGISTERS = 8


def compute_output(nest: Nest, at: Sequence[Expr], shape: Shape, lanes: Lanes | None = None) -> Expr:
    """Compute the output at indices into another shape of the same size."""
    return nest.read(nest.output, reindex(at, shape, nest.output.shape), lanes)


@once_per_job
def survey_map(job: Job) -> Survey:
    return survey(job, [job.root.shape], lambda nest, point: compute_output(nest, *point))


def _walk(job: Job, width: int) -> tuple[Shape, int]:
    """Return the shape to walk and the lanes. Short rows that differ only in step with memory are joined."""
    found = survey_map(job)
    shape, native = found.parts[0], native_lanes(job, found)
    period = math.lcm(shape[-1], native)
    if len(shape) < 2 or period > PERIOD_REGISTERS * native or any(len(cuts) > 2 for cuts in found.cuts[-2:]):
        return shape, width
    if any(steps[-2:] != (shape[-1], 1) and (steps[-2] != 0 or steps[-1] is None) for steps in found.loads):
        return shape, width
    # Each vector then holds whole rows, so what is broadcast along them is loaded once, before the loop.
    return (*shape[:-2], shape[-2] * shape[-1]), period * max(width // period, 1)


def _hoist(job: Job, nest: CpuNest, at: Sequence[Expr], shape: Shape, cuts: Cuts, width: int) -> None:
    """Load what a whole row shares before its loop. LLVM cannot tell that the stores leave it alone.

    One vector is computed and dropped. The nest remembers its loads, and LLVM removes the rest.
    """
    (start, stop), lanes = longest(cuts), nest.lanes(width)
    if stop - start >= 2 * width and any(not steps[-1] for steps in survey_map(job).loads):
        compute_output(nest, [*at, start + lanes.index], shape, lanes)


@register
class Elementwise(Schedule):
    name, backend, family = "elementwise", "cpu", "map"

    def space(self, job: Job) -> Iterator[Knobs]:
        for width in widths(job, survey_map(job)):
            yield {"lanes": width}

    def cost(self, job: Job, knobs: Knobs) -> float:
        shape, _ = _walk(job, knobs["lanes"])
        return job.root.size * element_cycles(job, survey_map(job), -1, knobs["lanes"], shape[-1])

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {"n": [knobs["lanes"]]}

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        (shape, width), cuts = _walk(job, knobs["lanes"]), survey_map(job).cuts
        along = (*cuts[-1][:-1], shape[-1])
        for *outer, span in pieces(job, nest, shape, self.cost(job, knobs), [1] * (len(shape) - 1) + [width]):
            for at in points(nest, outer):
                for _ in nest.branch(interior(at, cuts)):
                    _hoist(job, nest, at, shape, along, width)
                    for index, lanes in vectors(nest, along, width, span):
                        value = compute_output(nest, [*at, index], shape, lanes)
                        nest.write(job.root, [*at, index], value, lanes, shape)
