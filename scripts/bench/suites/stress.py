"""Time and memory at ten times the size, and memory after many calls and many builds."""

import gc
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import acl_tvm as acl
from acl_tvm.program import Program
from bench import clock
from bench.cases import conv2d, depthwise, draw, gemm, softmax
from bench.suites import Options, Row

MEGABYTE = 1 << 20


def run(options: Options) -> Iterator[Row]:
    for name, usual, larger in (
        ("gemm", partial(gemm, 256, 256, 256), partial(gemm, 2560, 256, 256)),
        ("conv2d", partial(conv2d, 60, 32, 32, 3), partial(conv2d, 190, 32, 32, 3)),
        ("depthwise", partial(depthwise, 60, 96), partial(depthwise, 190, 96)),
        ("softmax", partial(softmax, 500, 500), partial(softmax, 5000, 500)),
    ):
        if options.wants(group := "ten times the size", name):
            cases = usual(), larger()
            programs = [case.build() for case in cases]
            small, large = clock.race(
                *(partial(x, *case.inputs) for x, case in zip(programs, cases, strict=True))
            )
            yield Row(group, f"{name}, time", "clock", "limit", large, 20 * small, "s", floor=1)
            small, large = (x.inputs[0].nbytes + x.lowered.arena_bytes + _scratch(x) for x in programs)
            yield Row(group, f"{name}, memory", "plan", "limit", large, 11 * small, "bytes", floor=1)
    a = draw(8, 8)
    for name, count, step, limit in (
        ("calls", 100_000, lambda _: acl.gemm(a, a), MEGABYTE),
        (
            "builds",
            1_000,
            lambda n: acl.build(acl.add, acl.Spec(n + 1), acl.Spec(1))(draw(n + 1), a[0, :1]),
            16 * MEGABYTE,
        ),
    ):
        if options.wants(group := "leaks", case := f"{count:,} {name}"):
            yield Row(
                group,
                case,
                "resident memory",
                "limit",
                max(_growth(step, count), 4096),
                limit,
                "bytes",
                floor=1,
            )


def _scratch(program: Program) -> int:
    return max(int(getattr(kernel, "scratch_bytes", 0)) for kernel in program.lowered.kernels)


def _growth(step: Callable[[int], object], count: int) -> int:
    """Return what `count` steps add, after others have filled the bounded caches."""
    sizes = []
    for numbers in range(count, count + count // 5), range(count):
        for number in numbers:
            step(number)
        gc.collect()
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return sizes[1] - sizes[0]
