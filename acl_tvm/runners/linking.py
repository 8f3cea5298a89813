"""Links a program's tables and kernels, without its constants, into a cached file that a runner can load."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from acl_tvm import cache, tables, toolchain
from acl_tvm.errors import Error
from acl_tvm.lowered import Lowered


def linked(lowered: Lowered, table: str, kind: str, link: Callable[[list[bytes]], bytes]) -> Path:
    """Return the file that `link` makes of the program's objects. They define `acl_linked`, its table."""
    arch, kernels = lowered.target.cpu.arch, [kernel.code for kernel in tables.cpu_kernels(lowered)]
    source = f"{table}\nconst acl_program *const acl_linked = &acl_table;\n"
    key: list[str | bytes] = [kind, toolchain.identity(), arch, source, *kernels]
    return cache.file(key, lambda: link([toolchain.compile_c(arch, source), *kernels]))


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(
            f"could not load compiled code: {error}; if that disk forbids programs, set ACL_TVM_CACHE_DIR"
        ) from None
