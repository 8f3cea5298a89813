"""Statistics from Mesa's Mali and Adreno compilers, on their no-op devices under qemu. Nothing is run."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from acl_tvm.errors import Error
from bench import tools

PACKAGES = ("mesa-opencl-icd", "mesa-drm-shim", "ocl-icd-libopencl1", "opencl-c-headers")
DRIVERS = {
    "mali-g610": ("panfrost", "PAN_GPU_ID=a867,BIFROST_MESA_DEBUG=shaderdb"),
    "adreno-740": ("freedreno", "FD_GPU_ID=740,IR3_SHADER_DEBUG=disasm"),
}


class Statistics(NamedTuple):
    instructions: float
    load_store: float  # cycles on Mali; on Adreno, instructions
    spills: float


@functools.cache
def root() -> Path:
    """Return the folder that holds Debian's arm64 build of Mesa."""
    folder = tools.acl_root().with_name("mesa")
    if not folder.exists():
        print("Fetching Mesa from Debian", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            tools.run(Path(__file__).with_name("fetch-debian"), f"{draft}/mesa", *PACKAGES)
            Path(draft, "mesa").rename(folder)
    return folder


def statistics(target: str, kernels: Sequence[tuple[str, str]]) -> list[Statistics | None]:
    """Compile each (name, code), and return its figures if Mesa could."""
    # Mesa's cache saves half a minute of start-up, but a kernel that is found there prints nothing. So it is
    # filled once without kernels, and then copied.
    if not (seed := root() / f"cache-{target}").exists():
        _compile(target, [], seed)
    figures: list[Statistics | None] = []
    while rest := kernels[len(figures) :]:  # Mesa crashes now and then, so a kernel gets a second try
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(seed, folder, dirs_exist_ok=True)
            start, *logs = _compile(target, rest, Path(folder)).split("@kernel\n")
        if not logs:
            raise Error(f"Mesa found no {target}: {start[-1000:]}")
        crashed_late = len(logs) > 1 and _parse(logs[-1]) is None
        figures += map(_parse, logs[:-1] if crashed_late else logs)
    return figures


def _parse(log: str) -> Statistics | None:
    """Mesa compiles a kernel with and without global offsets. Each figure is the worse of the two."""
    if mali := re.findall(r"(\d+) inst,.* ([\d.]+) ls,.* (\d+):\d+ spills", log):
        return Statistics(*np.array(mali, float).max(axis=0).tolist())
    if adreno := re.findall(r"; CL prog \S+ (\d+) instr,[\s\S]*? (\d+) cat5, (\d+) cat6", log):
        instructions, textures, buffers = np.array(adreno, float).T
        return Statistics(instructions.max(), (textures + buffers).max(), len(re.findall(r"\bstp\.", log)))
    return None


def _compile(target: str, kernels: Sequence[tuple[str, str]], cache: Path) -> str:
    (driver, settings), libraries = DRIVERS[target], root() / "usr/lib/aarch64-linux-gnu"
    environment = [
        settings,
        f"LD_PRELOAD={libraries}/lib{driver}_noop_drm_shim.so",
        f"RUSTICL_ENABLE={driver}",
        f"OCL_ICD_VENDORS={root()}/etc/OpenCL/vendors",
        f"MESA_SHADER_CACHE_DIR={cache}",
    ]
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        tools.run(
            *("aarch64-linux-gnu-gcc", "-idirafter", root() / "usr/include", tools.NATIVE / "mesa_compile.c"),
            *(libraries / "libOpenCL.so.1", "-Wl,--allow-shlib-undefined", "-o", f"{folder}/compile"),
        )
        command = ["qemu-aarch64", "-L", str(root()), "-E", ",".join(environment), f"{folder}/compile"]
        for number, (name, code) in enumerate(kernels):
            Path(folder, f"{number}.cl").write_text(code)
            command += [f"{folder}/{number}.cl", name]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        ).stdout
