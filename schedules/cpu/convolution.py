"""Convolution on the GEMM core. Neither schedule makes an im2col of the whole image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from acl_tvm.graph.patterns import Convolution, Sweep
from acl_tvm.graph.primitives import Expr, storage
from acl_tvm.graph.tensor import Tensor, inside, unravel, view
from acl_tvm.schedules.cpu import operands
from acl_tvm.schedules.cpu.core import Block, Core, Rows, Task
from acl_tvm.schedules.cpu.gemm import Gemm
from acl_tvm.schedules.cpu.nest import CpuNest
from acl_tvm.schedules.cpu.plan import Plan, Problem, Staging
from acl_tvm.schedules.evaluation import Lanes
from acl_tvm.schedules.probe import stride
from acl_tvm.schedules.registry import Job, Knobs, register
from acl_tvm.spec import Spec

SLACK = 16  # elements past the end of a staged line, so that its last load can be a whole vector


def is_pointwise(convolution: Convolution) -> bool:
    """Whether the image is the lhs as it stands."""
    plain = all(
        sweep[:2] == (1, 1) and not (sweep.before or sweep.after)
        for sweep in (convolution.down, convolution.across)
    )
    return plain and convolution.lhs.shape[0] == 1


def overhangs(sweep: Sweep, extent: int) -> bool:
    return sweep.before > 0 or sweep.reach > extent


class PointwiseCore(Core):
    def source(self) -> Tensor:
        return view(self.job.pattern.image, self.job.pattern.lhs.shape)


class Im2colCore(Core):
    """A run is one cell of the window. Its channels, or padding, are copied into the strip."""

    def source(self) -> Tensor:
        return self.job.pattern.image

    def copy_row(self, block: Block, rows: Rows, run: Expr, row: Expr) -> None:
        nest, convolution, image = self.nest, self.job.pattern, self.lhs
        window = convolution.down, convolution.across
        batch, *at = map(
            nest.let, unravel(rows.first + row, (image.shape[0], *(sweep.outputs for sweep in window)))
        )
        offsets = unravel(block.first_run + run, [sweep.size for sweep in window])
        y, x = (
            nest.let(sweep.cell(index, offset))
            for sweep, index, offset in zip(window, at, offsets, strict=True)
        )
        first = block.task.z * self.plan.problem.depth + block.first_k
        for present in nest.branch(inside((y, x), image.shape[1:3])):
            if present:
                self.copy(
                    block, rows, run, row, lambda k, lanes: nest.read(image, (batch, y, x, first + k), lanes)
                )
            else:
                self.copy(block, rows, run, row, lambda _, lanes: _padding(nest, image, lanes))


class DirectCore(Core):
    """Tiles run along x and read the image's lines. Lines that need padding or converting are staged first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        convolution, plan = self.job.pattern, self.plan
        self.down, self.across = convolution.down, convolution.across
        self.channels = convolution.rhs.shape[1] // (self.down.size * self.across.size)
        batches, height, width, channels = self.lhs.shape
        self.lines = view(self.lhs, (batches, height, width * channels))
        self.staged = None
        if plan.stages:
            lines = (plan.block_rows - 1) * (self.down.outputs > 1) * self.down.stride + self.down.span
            self.staged = self.nest.scratch(
                Spec((lines, self.across.reach * self.channels + SLACK), plan.unit.lhs)
            )
            self.reads_past = True

    def source(self) -> Tensor:
        return self.job.pattern.image

    def begin(self, task: Task) -> None:
        if self.staged is None:
            return
        nest, staged, (_, height, width, total) = self.nest, self.staged, self.lhs.shape
        left = min(self.across.before, self.across.reach)
        pixels, channels = min(width, self.across.reach - left), self.channels

        def vectors(start: Expr, count: int) -> Iterator[tuple[Expr, Lanes]]:
            for at, valid in nest.tiles(count, self.plan.grain):
                yield start + at + (lanes := nest.lanes(valid)).index, lanes

        def pad(line: Expr, first: int, last: int) -> None:
            for at, lanes in vectors(first * channels, (last - first) * channels):
                nest.write(staged, (line, at), _padding(nest, self.lhs, lanes), lanes)

        for line in nest.loop(staged.shape[0], name="line"):
            y = nest.let(self.down.cell(self.first_line(task), 0) + line)
            for present in nest.branch(inside([y], [height])):
                pad(line, 0, left if present else self.across.reach)
                if present:
                    pad(line, left + pixels, self.across.reach)
                    whole = channels == total and stride(self.job, self.lines, 2) == 1
                    for x in nest.loop(1 if whole else pixels):
                        for at, lanes in vectors(0, channels * (pixels if whole else 1)):
                            place = (task.batch, y, at) if whole else (task.batch, y, x, task.z * channels + at)
                            value = nest.read(self.lines if whole else self.lhs, place, lanes)
                            nest.write(staged, (line, (left + x) * channels + at), value, lanes)

    def elements(self, block: Block, rows: Rows, run: Expr) -> operands.Elements:
        task = block.task
        dy, dx = (
            (run, 0)
            if self.plan.problem.runs == self.down.size
            else unravel(run, (self.down.size, self.across.size))
        )

        def read(row: Expr, k: Expr, lanes: Lanes) -> Expr:
            x = (rows.first + row) * self.across.stride + dx * self.across.dilation
            if self.staged is None:
                return self.nest.read(
                    self.lines, (task.batch, self.down.cell(rows.line, dy), x * self.channels + k), lanes
                )
            line = (rows.line - self.first_line(task)) * self.down.stride + dy * self.down.dilation
            return self.nest.read(self.staged, (line, x * self.channels + k), lanes)

        return read

    def first_line(self, task: Task) -> Expr:
        return task.row_block * self.plan.block_rows if self.down.outputs > 1 else 0


class ConvolutionGemm(Gemm):
    family = "convolution"
    windowed: type[Core]

    def core(self, job: Job, plan: Plan, nest: CpuNest) -> Core:
        return (PointwiseCore if is_pointwise(job.pattern) else self.windowed)(job, plan, nest)

    def lhs_of(self, job: Job) -> Tensor:
        pattern = job.pattern
        return view(pattern.image, pattern.lhs.shape) if is_pointwise(pattern) else pattern.image

    def blocks(self, knobs: Knobs) -> Mapping[str, Sequence[int]]:
        sizes = super().blocks(knobs)
        return {"y": [knobs["row_block"] or 2], "x": [knobs["rows"]], "n": sizes["n"], "c": sizes["k"]}


@register
class Im2col(ConvolutionGemm):
    """Tiles take any pixels in order. Their windows are gathered a block at a time, as `interleaved` packs."""

    name, windowed, lhs_forms = "im2col", Im2colCore, ("copied", "transposed")

    def problem(self, job: Job) -> Problem:
        problem, cells = super().problem(job), job.pattern.down.size * job.pattern.across.size
        return replace(problem, runs=cells, depth=problem.depth // cells, lhs_reuse=_reuse(job.pattern))

    def forms(self, job: Job) -> Sequence[str]:
        return super().forms(job) if is_pointwise(job.pattern) else ["copied"]


@register
class Direct(ConvolutionGemm):
    """The micro-kernel reads the image itself, as `hybrid` reads its lhs. A run is one line of the window."""

    name, windowed = "direct", DirectCore

    def problem(self, job: Job) -> Problem:
        problem, convolution = super().problem(job), job.pattern
        if is_pointwise(convolution):
            return problem
        down, across, (batches, height, width, _) = (
            convolution.down,
            convolution.across,
            convolution.image.shape,
        )
        channels, runs = (
            problem.depth // (down.size * across.size),
            down.size * (across.size if across.dilation > 1 else 1),
        )
        lines = view(convolution.image, (batches, height, width * convolution.image.shape[3]))
        padded = (
            overhangs(down, height)
            or overhangs(across, width)
            or problem.multis > 1
            or stride(job, lines, 2) != 1
        )
        return replace(
            problem,
            batches=batches,
            lines=down.outputs,
            length=across.outputs,
            runs=runs,
            depth=problem.depth // runs,
            lhs_stride=across.stride * channels * problem.lhs_bytes,
            lhs_reuse=_reuse(convolution),
            staging=Staging(padded, down.stride, down.span, across.reach * channels),
        )


def _reuse(convolution: Convolution) -> float:
    return max(1, convolution.down.size / convolution.down.stride) * max(
        1, convolution.across.size / convolution.across.stride
    )


def _padding(nest: CpuNest, image: Tensor, lanes: Lanes) -> Expr:
    return nest.fill(image.spec.zero_point, storage(image.dtype), lanes.count)
