"""Starting a process, and whole messages to and from it. Either side learns of the other's death as an end of file."""

import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress

_LENGTH = struct.Struct("!Q")


class Link:
    """One thread may send while another receives, and any may close."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def to_parent(cls) -> "Link":
        """In a process that `spawn` started."""
        connection = socket.socket(fileno=int(sys.argv[1]))
        connection.set_inheritable(False)
        connection.settimeout(None)
        return cls(connection)

    def send(self, message: bytes) -> None:
        """A broken link is left for `receive` to report."""
        with suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(message)) + message)

    def receive(self, limit: int = sys.maxsize) -> bytearray | None:
        """None once the link is broken, or if the message is longer than `limit`."""
        header = self._read(_LENGTH.size)
        if header is None or (size := _LENGTH.unpack(header)[0]) > limit:
            return None
        return self._read(size)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which wakes a thread that is receiving
        self.socket.close()

    def _read(self, size: int) -> bytearray | None:
        data = bytearray(size)
        rest = memoryview(data)
        with suppress(OSError):
            while rest and (count := self.socket.recv_into(rest)):
                rest = rest[count:]
        return None if rest else data


def spawn(module: str, *, own_session: bool) -> tuple[subprocess.Popen[bytes], Link]:
    """Runs the `main` of `module`. Unlike multiprocessing, it does not import the user's script again.

    In its own session a process is spared the terminal's Ctrl-C, and can be killed along with all that it starts.
    """
    ours, theirs = socket.socketpair()
    ours.settimeout(None)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {module} import main; main()", str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=own_session,
        )
    return process, Link(ours)


def how_it_ended(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory"
    return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
