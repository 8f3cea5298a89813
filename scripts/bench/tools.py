"""Fetches ACL and builds the model's programs, once, outside the repository."""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from acl_tvm import cache
from acl_tvm.errors import Error

NATIVE = Path(__file__).parent / "native"


def run(*command: object, text: str | None = None, cwd: Path | None = None) -> str:
    """Run a program, on some text, and return what it printed."""
    try:
        done = subprocess.run(
            list(map(str, command)), input=text, text=True, capture_output=True, cwd=cwd, check=False
        )
    except FileNotFoundError:
        raise Error(f"{command[0]} is not installed; run scripts/setup --benchmarks") from None
    if done.returncode:
        raise Error(f"{command[0]} ended with status {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout


@functools.cache
def acl_root() -> Path:
    """Return the folder that holds Debian's arm64 build of ACL 24.11, under usr/."""
    root = platformdirs.user_cache_path("acl_tvm-benchmarks", ensure_exists=True) / "acl"
    if not root.exists():
        print("Fetching Arm Compute Library from Debian", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=root.parent) as folder:
            run(Path(__file__).with_name("fetch-acl"), f"{folder}/acl")
            Path(folder, "acl").rename(root)
    return root


def trace_plugin() -> Path:
    major, minor = re.findall(r"\d+", run("qemu-aarch64", "--version").partition("version")[2])[:2]
    version = f"-DQEMU_VERSION={100 * int(major) + int(minor)}"
    return _built("gcc", NATIVE / "trace_plugin.c", "-O3", "-shared", "-fPIC", version)


def acl_driver() -> Path:
    usr = acl_root() / "usr"
    return _built(
        "aarch64-linux-gnu-g++",
        NATIVE / "acl_driver.cpp",
        *("-O1", "-std=c++17", "-w", "-idirafter", usr / "include/aarch64-linux-gnu"),
        *(usr / "lib/aarch64-linux-gnu/libarm_compute.so", "-Wl,--allow-shlib-undefined"),
    )


def _built(compiler: str, source: Path, *options: object) -> Path:
    def make() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            run(compiler, source, *options, "-o", f"{folder}/program")
            return Path(folder, "program").read_bytes()

    return cache.file(
        [compiler, source.read_bytes(), (NATIVE / "mark.h").read_bytes(), *map(str, options)], make
    )
