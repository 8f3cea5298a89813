"""Real servers on 127.0.0.1 that stand in for boards."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return outcome


@contextlib.contextmanager
def started(command, **options):
    """Run a command in a process group of its own, and end that group afterwards."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Sshd(NamedTuple):
    port: int
    ssh: str  # the value for ACL_TVM_SSH
    temporary: Path  # the board's TMPDIR
    log: Path

    def address(self, port=None):
        return f"ssh://{getpass.getuser()}@127.0.0.1:{port or self.port}"


@contextlib.contextmanager
def sshd(folder, login='eval "$command"'):
    """Start OpenSSH's server with throw-away keys. `login` is the script that runs each $command."""
    port, temporary, log = free_port(), folder / "board tmp", folder / "log"
    temporary.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(f"""HostName 127.0.0.1
        Port {port}
        IdentityFile "{folder}/user"
        IdentitiesOnly yes
        UserKnownHostsFile "{folder}/known"
        HostKeyAlias board
        BatchMode yes
        KexAlgorithms curve25519-sha256""")
    (folder / "login").write_text(f'cd; export TMPDIR="{temporary}"; command=$SSH_ORIGINAL_COMMAND\n{login}')
    (folder / "sshd_config").write_text(f"""ListenAddress 127.0.0.1:{port}
        HostKey "{folder}/host"
        AuthorizedKeysFile "{folder}/user.pub"
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        SetEnv "HOME={folder}"
        Subsystem sftp /usr/lib/openssh/sftp-server
        ForceCommand sh "{folder}/login"\n""")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # the empty folder that root's sshd confines itself to
    program = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")
    assert program, "sshd is missing: apt install openssh-server"
    log.touch()
    with started([program, "-D", "-f", folder / "sshd_config", "-E", log]):
        assert eventually(lambda: "listening" in log.read_text()), log.read_text()
        yield Sshd(port, shlex.join(["ssh", "-F", str(folder / "ssh_config")]), temporary, log)


_RPC_SERVERS = """
import os, sys, time
from tvm.rpc import connect_tracker, server, tracker
hub = tracker.PopenTrackerServerState("127.0.0.1", int(sys.argv[1]), 65535, silent=True)
alone = server.PopenRPCServerState("127.0.0.1", hub.port + 1, 65535, silent=True)
lent = server.PopenRPCServerState(
    "127.0.0.1", alone.port + 1, 65535, tracker_addr=("127.0.0.1", hub.port), key="pi", silent=True
)
while "pi" not in connect_tracker("127.0.0.1", hub.port).summary()["queue_info"]:
    time.sleep(0.02)
print(alone.port, hub.port, flush=True)
os.read(0, 1)
os._exit(0)
"""


@contextlib.contextmanager
def rpc_servers():
    """Yield the ports of a TVM RPC server, and of a tracker that lends another under the key `pi`."""
    command = [sys.executable, "-c", _RPC_SERVERS, str(free_port())]
    with started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield tuple(map(int, process.stdout.readline().split()))


class Link:
    """A network cable to a local port, which can be cut or go dead."""

    def __init__(self, port):
        self._listener, self._clients = socket.create_server(("127.0.0.1", 0)), []
        self.port, self.dead = self._listener.getsockname()[1], False
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
                self._clients.append(ends[0])
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with contextlib.suppress(OSError):
                    destination.sendall(b"" if self.dead else data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_WR)

    def cut(self):
        """Hang up on the clients. The server sees a clean end, since a reset would stop TVM's for good."""
        for end in self._clients:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._clients.append(self._listener)
        self.cut()
