"""An export's instructions around its kernel, its size, its build time and its gain from threads."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import acl_tvm as acl
from acl_tvm.spec import Array
from bench import model
from bench.suites import Options, Row


def run(options: Options) -> Iterator[Row]:
    if options.wants(group := "export overhead", case := "NAME_run of one kernel"):
        yield Row(group, case, "qemu trace", "limit", _added_instructions(), 100, "instructions", floor=1)
    for target in ("rpi5", "mali-g610"):
        if options.wants("export time, export size", case := f"gemm 128x384x1536 for {target}"):
            seconds, nbytes = _export_cost(target)
            yield Row("export time", case, "clock", "limit", seconds, 3, "s", floor=1)
            yield Row(
                "export size", case, "file size", "limit", nbytes, 64_000, "bytes beyond weights", floor=1
            )
    if len(os.sched_getaffinity(0)) > 1 and options.wants(group := "export threads", case := "gemm 1024^3"):
        one, two = _seconds_on_one_and_two_threads()
        yield Row(group, case, "clock, 2 threads", "one thread", two, one, "s", goal=1.8)


def _matrix(rows: int, columns: int) -> Array:
    return np.random.default_rng(0).random((rows, columns), np.float32)


def _added_instructions() -> int:
    a = _matrix(16, 16)
    program = acl.build(acl.gemm, acl.Spec(a.shape), a, target="neoverse-n1", threads=1)
    [kernel] = program.lowered.kernels
    blocks = model.ours(program, [a], "neoverse-n1").blocks
    runtime = (block for block in blocks if kernel.name not in block.function and block.function != "main")
    return sum(block.runs * len(block.lines) for block in runtime)


def _export_cost(target: str) -> tuple[float, int]:
    program = acl.build(acl.gemm, acl.Spec((128, 384)), _matrix(384, 1536), target=target)
    with tempfile.TemporaryDirectory() as folder:
        program.export(folder, "layer")  # warms the toolchain
        start = time.perf_counter()
        program.export(folder, "layer")
        seconds, nbytes = time.perf_counter() - start, Path(folder, "liblayer.so").stat().st_size
    return seconds, nbytes - sum(constant.data.nbytes for constant in program.lowered.constants)


def _seconds_on_one_and_two_threads() -> tuple[float, float]:
    """Return the best of many calls, taken in turns so that both meet the same noise."""
    a, libraries = _matrix(1024, 1024), []
    for threads in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            acl.build(acl.gemm, acl.Spec(a.shape), a, threads=threads).export(folder)
            libraries.append(acl.load(folder))
            np.testing.assert_allclose(libraries[-1](a), a.astype("float64") @ a, rtol=1e-4)
    one, two = np.min(
        [[library.runner.time([a], 1, 5) for library in libraries] for _ in range(10)], axis=(0, 2)
    )
    return float(one), float(two)
