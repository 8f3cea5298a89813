"""Runs a CPU program inside this process."""

import _ctypes
import ctypes
import functools
import importlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from acl_tvm import cache, toolchain
from acl_tvm.errors import Error
from acl_tvm.lowered import Lowered
from acl_tvm.runners.linking import linked, open_library
from acl_tvm.runners.sampling import SamplingRunner
from acl_tvm.spec import Array

BRIEF_BYTES = 8192  # a program over so little memory keeps the GIL
_PYARRAY_EMPTY = 184  # its place in the table is part of NumPy's ABI


def pointers(arrays: Sequence[Array]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class NativeRunner(SamplingRunner):
    place = "this machine"

    @functools.cached_property
    def _program(self) -> "_Loaded":
        return _Loaded(self.lowered)

    def __reduce__(self) -> tuple[object, ...]:
        return NativeRunner, (self.lowered,)  # a copy loads the code for itself

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._program.call(pointers([*inputs, *outputs]), 0, None)

    def try_run(self, inputs: tuple[object, ...], outputs: tuple[object, ...]) -> bool:
        # From now on the C function hides this method, so that a call runs no Python.
        vars(self)["try_run"] = self._program.make_caller(allocating=False)
        return self.try_run(inputs, outputs)

    def try_call(self, inputs: tuple[object, ...]) -> tuple[Array, ...] | None:
        vars(self)["try_call"] = self._program.make_caller(allocating=True)
        return self.try_call(inputs)

    def sample(self, inputs: Sequence[Array], calls: int, seconds: Array) -> None:
        outputs = self.new_outputs()
        io = pointers([*inputs, *outputs])
        self._program.call(io, 0, None)
        for row in seconds:
            self._program.call(io, calls, row.ctypes.data)


class _Binding(ctypes.Structure):
    """Mirrors `binding` in runtime/python.c."""

    _fields_ = (
        ("program", ctypes.c_void_p),
        ("constants", ctypes.POINTER(ctypes.c_void_p)),
        ("models", ctypes.py_object),
        ("threads", ctypes.c_long),
        ("header_bytes", ctypes.c_long),
        ("brief", ctypes.c_long),
        ("empty", ctypes.c_void_p),
        ("idle", ctypes.c_void_p * 8),
    )


class _Loaded:
    """A program's code and contexts, which are released when nothing can call them any more."""

    def __init__(self, lowered: Lowered) -> None:
        self.runtime = _runtime(lowered.target.cpu.arch)
        library = open_library(linked(lowered, _link_kernels))
        self.constants = [constant.data for constant in lowered.constants]
        specs = (*lowered.inputs, *lowered.outputs)
        sizes = [spec.nbytes for spec in specs] + [data.nbytes for data in self.constants]
        self.binding = _Binding(
            ctypes.c_void_p.in_dll(library, "acl_linked"),
            pointers(self.constants),
            tuple(np.broadcast_to(np.empty((), spec.dtype), spec.shape) for spec in specs),
            lowered.threads,
            object.__basicsize__,
            lowered.arena_bytes + sum(sizes) <= BRIEF_BYTES,
            _numpy_api()[_PYARRAY_EMPTY],
        )
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, _release, self.runtime, self.binding, library).atexit = False

    def call(self, io: object, calls: int, seconds: int | None) -> None:
        if self.runtime.acl_call(self.binding, io, calls, seconds):
            raise Error("out of memory for the program's temporaries; free some, or split the work")

    def make_caller(self, allocating: bool) -> Any:
        kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_int)
        return kind(("acl_make_caller", self.runtime))((ctypes.addressof(self.binding), self), allocating)


def _numpy_api() -> Any:
    """Return the table of NumPy's C functions, found as its own import_array finds it."""
    kind = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _link_kernels(arch: str, objects: list[bytes]) -> bytes:
    # Two segments in place of four: a process has a limited number of mappings.
    return toolchain.link(objects, "-shared", "-Bsymbolic", "--no-rosegment", "-znorelro")


def _release(runtime: ctypes.CDLL, binding: _Binding, library: ctypes.CDLL) -> None:
    runtime.acl_release(ctypes.byref(binding))
    _ctypes.dlclose(library._handle)


@functools.cache
def _runtime(arch: str) -> ctypes.CDLL:
    def make() -> bytes:
        return toolchain.link([toolchain.compile_c(arch, '#include "python.c"', "-O2")], "-shared")

    runtime = open_library(cache.file(["python runtime", toolchain.identity(), arch], make))
    runtime.acl_call.argtypes = (ctypes.POINTER(_Binding), ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p)
    os.register_at_fork(after_in_child=runtime.acl_forget_pool)
    return runtime
