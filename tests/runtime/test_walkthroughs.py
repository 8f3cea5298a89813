"""The commands of docs/boards.md, against an sshd on this machine."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import servers

from acl_tvm.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "boards.md").read_text("utf-8")
GCC, ZIG = "aarch64-linux-gnu-gcc -static", "python -m ziglang cc -target aarch64-linux-gnu.2.28"
PI_CORE = """processor	: {}
Features	: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer	: 0x41
CPU part	: 0xd0b

"""
# Answers `uname` and serves /proc and /sys as a Pi 5 would, and runs what is sent to it under qemu.
PI_LOGIN = r"""
command=$(printf %s "$command" | sed -E "s/uname -m/echo aarch64/; s# /(proc|sys)/# $HOME/\1/#g;
    s#(^|[;|] )(\./)#\1qemu-aarch64 -cpu cortex-a76 -L SYSROOT \2#")
case $command in *cpuinfo*) eval "$command" | sed "s#$HOME##" ;; *) eval "$command" ;; esac
""".replace("SYSROOT", "/" if platform.machine() == "aarch64" else "/usr/aarch64-linux-gnu")


@pytest.fixture
def walk(tmp_path, monkeypatch, capsys):
    """Return a function that runs a section's commands on a board, and returns what they print."""
    board, tools, laptop = (tmp_path / name for name in ("board", "tools", "laptop"))
    for folder in (board / "proc", tools, laptop):
        folder.mkdir(parents=True)
    (board / "proc" / "cpuinfo").write_text("".join(map(PI_CORE.format, range(4))))
    (laptop / "main.c").write_text(re.search(r"```c\n(.*?)```", PAGE, re.DOTALL)[1])
    # Under this configuration every host's name means the test's own server.
    commands = {name: f"/usr/bin/{name} -F {shlex.quote(str(board / 'ssh_config'))}" for name in ("ssh", "scp")}
    for name, command in (commands | {"python": shlex.quote(sys.executable)}).items():
        (tools / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.chdir(laptop)

    def run(heading, *login, page=PAGE):
        section = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
        monkeypatch.setenv("BOARD", heading.replace(" ", "-").lower())
        with servers.sshd(board, *login):
            for line in "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines():
                if line.startswith("acl-tvm "):  # in this process, which saves loading TVM each time
                    assert main(shlex.split(os.path.expandvars(line))[1:]) == 0, capsys.readouterr()
                else:
                    print(subprocess.check_output(line, shell=True, text=True, stdin=subprocess.DEVNULL))
        return capsys.readouterr().out

    return run


def check_results(file):
    document = json.loads(Path(file).read_text())
    assert document["place"].startswith("ssh://") and not document["emulated"]
    assert len(document["results"]) > 1
    assert all(row["seconds"] > 0 and not row["problem"] for row in document["results"])


@pytest.mark.parametrize("compiler", [GCC, pytest.param(ZIG, marks=pytest.mark.wide)], ids=["gcc", "zig"])
def test_raspberry_pi(walk, compiler):
    assert compiler in PAGE
    printed = walk("Raspberry Pi", PI_LOGIN, page=PAGE.replace(GCC, compiler))
    assert re.search(r"use --target .*rpi5", printed)
    assert "success: y[0] =" in printed
    if platform.machine() != "aarch64":  # so the probe that loads OpenCL starts on Arm too
        assert "no OpenCL library" in printed
    check_results("pi.json")


def test_rk3588(walk):
    assert "success: y[0] =" in walk("RK3588")
    assert json.loads(Path("out/layer.manifest.json").read_text())["backend"] == "opencl"
    check_results("cpu.json")
