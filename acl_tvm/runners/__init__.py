"""The ways of running a lowered program, and the choice among them."""

from acl_tvm import requirements, targets
from acl_tvm.errors import Error
from acl_tvm.lowered import Lowered
from acl_tvm.runners import address
from acl_tvm.runners.base import Runner
from acl_tvm.runners.driver import LocalRunner
from acl_tvm.runners.native import NativeRunner
from acl_tvm.runners.rpc import RpcRunner
from acl_tvm.runners.ssh import SshRunner


def runner_for(lowered: Lowered, device: str | None = None, guard: bool = False) -> Runner:
    """Return the runner for `device`: this machine if it can run the program, and otherwise an emulator.

    With `guard`, memory that a kernel should not touch is protected, and what it should write starts as 0xFF.
    """
    if device is None and lowered.target.gpu:
        from acl_tvm.runners.opencl import OpenClRunner

        return OpenClRunner(lowered, guard=guard)
    if device is None and requirements.runs_on(lowered, targets.host_cpu()):
        return LocalRunner(lowered, guard, emulate=False) if guard else NativeRunner(lowered)
    if device is None or (device == "qemu" and not lowered.target.gpu):
        return LocalRunner(lowered, guard, emulate=True)
    board = address.parse(device)
    if board.scheme == "ssh":
        return SshRunner(lowered, guard, board)
    if lowered.target.gpu:
        raise Error(f"device={device!r} runs CPU programs only; for {lowered.target.name} use ssh://user@host")
    return RpcRunner(lowered, guard, board)
