"""Runs a CPU program through a TVM RPC server, or a tracker that lends one.

A server takes one session at a time, so each call has a session of its own and leaves the board free.
"""

import os
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from acl_tvm import glibc, tables, toolchain
from acl_tvm.errors import Error
from acl_tvm.lowered import Lowered
from acl_tvm.runners import process
from acl_tvm.runners.address import Address
from acl_tvm.runners.driver import DriverRunner

_SLOW_LINK = (
    500_000  # bytes a second: TVM reports no progress, so a transfer gets this long before it times out
)
_turns: dict[Address, threading.Lock] = {}


class CannotLoad(Error):
    """The server refused the module, most likely for being of another architecture."""


class RpcRunner(DriverRunner):
    def __init__(self, lowered: Lowered, guard: bool, address: Address) -> None:
        super().__init__(lowered, guard)
        self.address, self.place = address, str(address)

    def link(self, arch: str, objects: list[bytes]) -> bytes:
        return glibc.link_library(arch, [toolchain.runtime_object(arch, "rpc.c"), *objects])

    def execute(self, arguments: list[str], inputs: list[memoryview], silence: int) -> process.Finished:
        """Given one argument in place of the driver's, this runs it as a shell script."""
        import tvm.rpc  # noqa: F401  (here, so that loading it does not count against the time-out)

        files = {"driver.so": bytearray(self.driver().read_bytes())}
        files["stdin"] = bytearray().join([*tables.weights(self.lowered), *inputs])
        with _turns.setdefault(self.address, threading.Lock()):
            return _watch(self.address, lambda: self._steps(files, arguments), silence)

    def _steps(self, files: dict[str, bytearray], arguments: list[str]) -> Iterator[int | process.Finished]:
        """Yield the bytes that each step is about to move, and at last the result."""
        session = _connect(self.address)
        for name, content in files.items():
            yield len(content)
            session.upload(content, name)
        try:
            module = session.load_module("driver.so")
        except RuntimeError as error:
            target = self.lowered.target
            raise CannotLoad(
                f"{self.place} cannot load a program for {target.name}; is it {target.cpu.arch} Linux? "
                f"`acl-tvm doctor --device {self.place}` names its target\n{_last_line(error)}"
            ) from None
        paths = map(session.get_function("tvm.rpc.server.workpath"), ("stdin", "stdout", "stderr"))
        if (child := module["start"](*paths, *arguments)) < 0:
            raise Error(f"{self.place} could not start a process; it may be out of memory")
        while (status := module["wait"](child)) < 0:  # the driver's own alarm ends a hung kernel
            yield 0
        yield sum(spec.nbytes for spec in self.lowered.outputs)
        output, errors = (bytearray(session.download(name)) for name in ("stdout", "stderr"))
        yield process.Finished(os.waitstatus_to_exitcode(status), output, errors.decode(errors="replace"))


def _watch(address: Address, steps: Callable[[], Iterable[Any]], silence: int) -> process.Finished:
    """Take the steps on another thread, since TVM's client has no time-out and cannot be interrupted."""
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    abandoned = threading.Event()

    def work() -> None:
        try:
            for event in steps():
                if abandoned.is_set():
                    return
                events.put(event)
        except Exception as error:
            lost = Error(f"the connection to {address} failed or was lost: {_last_line(error)}")
            events.put(type(error)(str(error)) if isinstance(error, Error) else lost)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    event = 0
    try:
        while isinstance(event, int):
            event = events.get(timeout=silence + 1 + event / _SLOW_LINK)
    except queue.Empty:
        raise Error(
            f"{address} gave no answer in {silence} s (ACL_TVM_TIMEOUT); it is busy or cut off"
        ) from None
    finally:
        abandoned.set()
    worker.join(silence)  # it closes the session, which TVM must not be doing while Python exits
    if isinstance(event, Error):
        raise event
    return event


def _connect(address: Address) -> Any:
    from tvm import rpc

    # Only a tracker echoes its magic number; a server hangs up on it.
    magic = struct.pack("<i", rpc.base.RPC_TRACKER_MAGIC)
    with socket.create_connection((address.host, address.port), process.timeout()) as probe:
        probe.sendall(magic)
        is_tracker = probe.recv(len(magic), socket.MSG_WAITALL) == magic
    if not is_tracker:
        return rpc.connect(address.host, address.port, address.key or "")
    tracker = rpc.connect_tracker(address.host, address.port)
    keys = sorted(tracker.summary()["queue_info"])
    key = address.key or (keys[0] if len(keys) == 1 else None)
    if key not in keys:
        raise Error(
            f"{address} is a tracker, whose keys are {', '.join(keys) or 'none yet'}; use rpc://host:port/key"
        )
    return tracker.request(key)


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
