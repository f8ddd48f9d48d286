"""A child process: starting it, whole messages to and from it, stopping it, and saying how it ended.

Each child ends when its parent does, however that ends. `supervisor.py` has the rules for starting one again.
"""

import ctypes
import os
import pickle
import pkgutil
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stoker.errors import EngineError

_LENGTH = struct.Struct("!Q")
_DYING_SECONDS = 1.0  # from a broken link to an exit status
_LINGERING_SECONDS = 60.0  # a killed process may be stuck in a driver
_LOOK_SECONDS, _STILL_LOOKS = 2.0, 4  # in looks, so that a pause of the whole machine counts as one
# A host that loses power closes nothing. With these it is missed within about ten seconds, idle or not.
_LIVENESS = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


class ChildError(EngineError):
    """A child ended, or was ended, while an answer was due."""


class SilenceError(ChildError):
    """A child missed its deadline, and was killed."""


class LimitError(ChildError):
    """A child used up the processor time that it had set itself with `limited`."""


class Link:
    """Whole messages over a socket. One thread may send while another receives, and any may close."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def over_tcp(cls, connection: socket.socket) -> "Link":
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _LIVENESS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return cls(connection)

    def send(self, message: bytes) -> None:
        """A failure is left for `receive` to report."""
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


class Child:
    """A Python process that runs `main(link, *arguments)`. Unlike multiprocessing, it imports no user's script again.

    `main` is a function or its `module:name`. The arguments are pickled and go over the link, so they may hold a key.
    `name` is for messages, and `label` for `ps`. `output` takes each line that it prints, in place of the terminal.
    With `own_group` it is spared the terminal's Ctrl-C, and all that it starts ends with it.
    One that is `restless` always computes while an answer is due, so it is killed as hung if it does not.
    The working folder may be a checkpoint's, so the child imports from there only with `callers_code`.
    """

    def __init__(
        self,
        name: str,
        main: Callable[..., object] | str,
        *arguments: object,
        own_group: bool = True,
        callers_code: bool = False,
        restless: bool = False,
        label: str = "",
        variables: Mapping[str, str] = os.environ,
        inherits: Sequence[int] = (),
        output: Callable[[str], None] | None = None,
    ) -> None:
        self.name, self._own_group, self._parent = name, own_group, os.getpid()
        target = main if isinstance(main, str) else f"{main.__module__}:{main.__name__}"
        first, (ours, theirs) = pickle.dumps(arguments), socket.socketpair()
        ours.settimeout(None)
        with theirs:
            program = f"from {__name__} import run; run()"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno()), target, label],
                env={**variables, "PYTHONPATH": _import_path(callers_code)},
                stdin=subprocess.PIPE,  # never written to: its end tells the child that this process has gone
                stdout=subprocess.PIPE if output else None,
                stderr=subprocess.STDOUT if output else None,
                pass_fds=[theirs.fileno(), *inherits],
                start_new_session=own_group,
            )
        self.pid, self.link, self.ended = self._process.pid, Link(ours), threading.Event()
        self.awaited, self._still_looks = False, 0
        if restless:
            threading.Thread(target=self._watch, name=f"stoker-watch-{self.pid}", daemon=True).start()
        threading.Thread(target=self._follow, args=(output,), name=f"stoker-child-{self.pid}", daemon=True).start()
        self.link.send(first)

    @property
    def status(self) -> int | None:
        return self._process.returncode

    @property
    def stalled(self) -> bool:
        """Whether an answer is due, and it has stopped computing."""
        return self.status is None and self.awaited and self._still_looks > 0

    @property
    def ending(self) -> str:
        """How it ended, as a sentence."""
        if (status := self.status) is None:
            return f"{self.name} was lost"
        if self._still_looks >= _STILL_LOOKS:
            return f"{self.name} hung, and was killed"
        if status == -signal.SIGKILL:
            return f"{self.name} was killed by SIGKILL, perhaps for want of memory"
        if status < 0:
            return f"{self.name} died of signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"

    def ask(self, message: bytes | None = None, seconds: float | None = None) -> bytearray:
        """Sends `message`, if any, and returns the child's next. Failing that, it stops the child and raises."""
        began, self.awaited = time.monotonic(), True
        try:
            if seconds is not None:
                with suppress(OSError):  # another thread has stopped it
                    self.link.socket.settimeout(seconds)
            if message is not None:
                self.link.send(message)
            if (answer := self.link.receive()) is not None:
                return answer
        except BaseException:
            self.stop()  # or the next caller would get this one's answer
            raise
        finally:
            self.awaited = False
        if seconds is not None and time.monotonic() - began >= seconds:
            self.stop()
            raise SilenceError(f"{self.name} gave no answer in {seconds:.0f} s")
        self.stop(_DYING_SECONDS)
        raise (LimitError if self.status == -signal.SIGPROF else ChildError)(self.ending)

    def stop(self, grace: float = 0.0, patience: float = _LINGERING_SECONDS) -> None:
        """Gives it `grace` seconds to exit, then kills it and waits up to `patience`. Any thread may, at any time."""
        if os.getpid() != self._parent:  # a fork's exit handlers must leave it alone
            return
        try:
            self.ended.wait(grace)
        finally:
            if self.status is None:
                self._kill()
            self.link.close()
        self.ended.wait(patience)

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL) if self._own_group else self._process.kill()

    def _watch(self) -> None:
        before = None
        while not self.ended.wait(_LOOK_SECONDS):
            used = _processor_time(self.pid) if self.awaited else None
            self._still_looks = self._still_looks + 1 if used is not None and used == before else 0
            if self._still_looks >= _STILL_LOOKS:
                self._kill()
                return
            before = used

    def _follow(self, output: Callable[[str], None] | None) -> None:
        reader = threading.Thread(target=_pass_on, args=(self._process.stdout, output), daemon=True)
        if output:
            reader.start()
        self._process.wait()
        self._kill()  # what it started, before its group's number can be given to another
        if output:
            reader.join(_LINGERING_SECONDS)
        assert self._process.stdin
        self._process.stdin.close()
        self.ended.set()


def _processor_time(pid: int) -> int | None:
    """In nanoseconds. None where the system does not say."""
    with suppress(AttributeError, OSError):
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int())) == 0:
            return time.clock_gettime_ns(clock.value)
    return None


def _import_path(with_working_folder: bool) -> str:
    """This process's own, since an application may have found its packages by editing sys.path."""
    folders = [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
    kept = [each for each in folders if with_working_folder or each != os.getcwd()]
    return os.pathsep.join([*kept, str(Path(__file__).parents[2])])


def _pass_on(pipe: IO[bytes], output: Callable[[str], None]) -> None:
    with pipe:
        for data in pipe:
            if line := data.decode(errors="replace").rstrip():
                with suppress(Exception):  # a full pipe would stall the child
                    output(line)


# The child's side.

_fatal_handlers: list[Callable[[str], None]] = []


def run() -> None:
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_end_with_parent, args=(lifeline,), name="stoker-lifeline", daemon=True).start()
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    link.socket.set_inheritable(False)
    link.socket.settimeout(None)
    if first := link.receive():
        pkgutil.resolve_name(sys.argv[2])(link, *pickle.loads(first))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def on_giving_up(handler: Callable[[str], None]) -> None:
    """`handler` tells the parent the reason, and ends this process."""
    _fatal_handlers.append(handler)


def give_up(reason: str) -> None:
    """In a child that its parent will start again, ends it at once, even if a thread is stuck. Elsewhere, nothing."""
    for handler in _fatal_handlers:
        handler(reason)


@contextmanager
def limited(seconds: float, memory: int) -> Iterator[None]:
    """After `seconds` of processor time the kernel ends this process. Beyond `memory` bytes, allocations fail."""
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def become(command: Sequence[str], variables: Mapping[str, str]) -> None:
    """Replaces this process with another program. Raises OSError if that cannot be started."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execvpe(command[0], list(command), variables)
