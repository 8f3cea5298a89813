"""GEMM by the clock against NumPy, and what a call, a build and a command cost."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import acl_tvm as acl
from acl_tvm.spec import Array
from bench import clock
from bench.cases import difference, draw
from bench.suites import Options, Row


def run(options: Options) -> Iterator[Row]:
    large = [(1024, 1024, 1024), *options.drawn("large", lambda r: tuple(r.randint(500, 1100) for _ in "mnk"))]
    for threads in range(1, min(len(os.sched_getaffinity(0)), 2) + 1):
        for shape in large:
            yield from _against_numpy("large GEMM", 1.0, shape, threads, False, options)
    small = [(8, 8, 8), (32, 32, 32), (64, 64, 64)]
    for shape in small + options.drawn("small", lambda r: tuple(r.randint(4, 64) for _ in "mnk")):
        yield from _against_numpy("small layer", 2.0, shape, 1, True, options)
    if options.wants("call overhead", "eager program export"):
        yield from _overheads()
    for m, n, k in [(128, 1536, 384), *options.drawn("build", lambda r: [r.randint(10, 500) for _ in "mnk"])]:
        if options.wants(group := "first build", case := f"gemm {m}x{n}x{k}"):
            yield Row(group, case, "clock", "limit", _first_build(m, n, k), 1.0, "s", floor=1)
    for line, limit in ("--help", 0.5), ("run gemm 128x384 const:384x1536", 5.0):
        if options.wants(group := "command line", case := f"acl-tvm {line}"):
            command = partial(subprocess.check_output, [sys.executable, "-m", "acl_tvm", *line.split()])
            yield Row(group, case, "clock", "limit", clock.race(command, rounds=1)[0], limit, "s")


def _against_numpy(
    group: str, goal: float, shape: tuple[int, ...], threads: int, layer: bool, options: Options
) -> Iterator[Row]:
    """A layer has constant weights, a bias and ReLU. Otherwise B is a run-time input, as it is to NumPy."""
    m, n, k = shape
    if not options.wants(group, case := f"gemm {m}x{n}x{k}"):
        return
    a, b, bias = draw(m, k), draw(k, n, seed=1), draw(n)

    def numpy_layer() -> Array:
        y = a @ b
        y += bias
        return np.maximum(y, 0, out=y)

    if layer:
        ours = partial(acl.build(acl.gemm, acl.Spec(a.shape), b, bias, activation="relu", threads=threads), a)
    else:
        ours = partial(acl.build(acl.gemm, acl.Spec(a.shape), acl.Spec(b.shape), threads=threads), a, b)
    theirs = numpy_layer if layer else partial(np.matmul, a, b)
    with threadpool_limits(threads):
        seconds, peer = clock.race(ours, theirs, threads=threads)
    yield Row(
        group,
        case,
        clock.instrument(threads),
        "NumPy",
        seconds,
        peer,
        "s",
        goal,
        problem=difference(ours(), theirs()),
    )


def _overheads() -> Iterator[Row]:
    a = draw(4, 4)
    program = acl.build(acl.gemm, acl.Spec(a.shape), acl.Spec(a.shape))
    with tempfile.TemporaryDirectory() as folder:
        loaded = acl.load(program.export(folder))
    kernel = program.benchmark().best
    for way, call in ("eager", acl.gemm), ("program", program), ("loaded export", loaded):
        [seconds] = clock.race(partial(call, a, a))
        yield Row("call overhead", f"gemm 4x4x4, {way}", "clock", "limit", seconds - kernel, 2e-6, "s", floor=1)


def _first_build(m: int, n: int, k: int) -> float:
    """Time a build and its first call from an empty cache, with TVM loaded."""
    a, b = draw(m, k), draw(k, n)
    acl.validate(acl.gemm, a, b)
    with clock.empty_cache():
        start = time.perf_counter()
        acl.build(acl.gemm, acl.Spec(a.shape), b)(a)
        return time.perf_counter() - start
