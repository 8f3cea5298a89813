"""Any kernel, a vector of outputs at a time along the last axes."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from acl_tvm.graph.tensor import unravel
from acl_tvm.schedules.cpu.nest import CpuNest, threads_for
from acl_tvm.schedules.probe import run_length
from acl_tvm.schedules.registry import Job, Knobs, Schedule, register

TASK_ELEMENTS = 4096


@register
class Elementwise(Schedule):
    name, backend, family = "elementwise", "cpu", "map"

    def space(self, job: Job) -> Iterator[Knobs]:
        yield {"lanes": job.target.cpu.vector_bytes // np.dtype(job.root.dtype).itemsize}

    def cost(self, job: Job, knobs: Knobs) -> float:
        terms = math.prod(job.anchor.reduction or ()) if job.group.anchor is not None else 1
        return float(job.root.size * terms * len(job.group.members) / knobs["lanes"])

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        return {"n": [knobs["lanes"]]}

    def emit(self, job: Job, knobs: Knobs, nest: CpuNest) -> None:
        shape, width = job.root.shape, knobs["lanes"]
        split = len(shape) - run_length(job, width)
        rows, length = math.prod(shape[:split]), math.prod(shape[split:])
        pieces = -(-length // TASK_ELEMENTS)
        for task in nest.tasks(rows * pieces, threads_for(job, self.cost(job, knobs))):
            outer = [nest.let(index) for index in unravel(task // pieces, shape[:split])]
            for first, size in nest.tile(task % pieces, length, TASK_ELEMENTS):
                for start, valid in nest.tiles(size, width):
                    lanes = nest.lanes(valid)
                    nest.produce([*outer, *unravel(first + start + lanes.index, shape[split:])], lanes)


@register
class Reduction(Elementwise):
    family = "reduction"


@register
class Rows(Elementwise):
    family = "rows"
