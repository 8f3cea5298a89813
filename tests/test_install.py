"""The package works outside the checkout, installed from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.wide)])
def test_install(source, tmp_path):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    if source == "git":
        for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *words.split(), cwd=copy)
        package = f"git+file://{copy}"
    else:
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, package)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"acl_tvm", "bin"}

    def files(folder):
        found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
        return {path.relative_to(folder) for path in found}

    assert files(site / "acl_tvm") == files(copy / "acl_tvm")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import acl_tvm; print(acl_tvm.__file__)", **options).startswith(str(site))
    run(
        sys.executable,
        site / "bin/acl-tvm",
        "build",
        "gemm",
        "4x5",
        "5x6",
        "--target",
        "rpi5",
        "-o",
        "out",
        **options,
    )
    assert (tmp_path / "out/libgemm.so").exists()
