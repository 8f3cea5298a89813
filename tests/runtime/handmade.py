"""Lowered programs whose kernels are written by hand, so that the runtime is tested apart from the compiler."""

import hashlib

import numpy as np

from acl_tvm import cache, targets, toolchain
from acl_tvm.lowered import Argument, Constant, CpuKernel, Launch, Lowered, Temporary
from acl_tvm.spec import Spec

X, Y = Argument("input", 0), Argument("output", 0)
W, T = Argument("constant", 0), Argument("temporary", 0)


def kernel(target, body, tasks=1, scratch_bytes=0):
    """Return a kernel that does `body` for each task i, with float pointers a, b, c and scratch."""
    name = "k" + hashlib.sha256(body.encode()).hexdigest()[:12]
    source = f"""
    int {name}(void *const *arguments, float *scratch, int begin, int end) {{
      #define a ((float *)arguments[0])
      #define b ((float *)arguments[1])
      #define c ((float *)arguments[2])
      for (int i = begin; i < end; i++) {{ {body}; }}
      return 0;
    }}"""
    cpu = targets.load(target).cpu
    code = cache.fetch([cpu.arch, source], lambda: toolchain.compile_c(cpu.arch, source, "-O1"))
    return CpuKernel(name, code, tasks, scratch_bytes, cpu.features)


def one_launch(target, body, n=8, tasks=None, scratch_bytes=0, threads=2):
    """Return a program from float32[n] `a` to float32[n] `b`."""
    launch = Launch(kernel(target, body, tasks or n, scratch_bytes), (X, Y), "handmade")
    return Lowered(targets.load(target), threads, (Spec(n),), (Spec(n),), (), (), 0, (launch,))


def chain(target, n=1000, threads=2):
    """Return a program that uses every kind of memory, and its reference: y = (x * w)[::-1] + bias."""
    w, bias = np.random.default_rng(n).integers(-9, 9, (2, n)).astype("float32")
    scale = kernel(target, "*(volatile float *)scratch = a[i]; c[i] = *(volatile float *)scratch * b[i]", n, 4)
    flip = kernel(target, f"c[i] = a[{n - 1} - i] + b[i]", n)
    launches = (Launch(scale, (X, W, T), "scale"), Launch(flip, (T, Argument("constant", 1), Y), "flip"))
    constants, temporaries = (Constant(w), Constant(bias)), (Temporary(64, 4 * n),)
    specs = (Spec(n),)
    lowered = Lowered(targets.load(target), threads, specs, specs, constants, temporaries, 64 + 4 * n, launches)
    return lowered, lambda x: (x * w)[::-1] + bias


def ramp(n=1000):
    return np.arange(n, dtype="float32")


def result(runner, x):
    y = np.full_like(x, -1)
    runner.run([x], [y])
    return y
