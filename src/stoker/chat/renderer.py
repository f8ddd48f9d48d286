"""Runs chat templates in a child process, with limits on time and memory.

Jinja's sandbox keeps a template from Python's objects, but `9 ** 9 ** 9` would still hold the GIL for ever.
"""

import atexit
import marshal
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from stoker.errors import ModelError

SECONDS, _SECONDS_A_BYTE = 2.0, 1e-6  # of processor time
_MEMORY, _TEXT, _BYTES_A_BYTE = 2**30, 2**24, 64


class Overrun(ModelError):
    """A template was stopped."""


class _Renderer:
    """The child starts on first use, and ends with its input, so it cannot outlive this process for long."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, message: bytes) -> tuple[bool, str]:
        with self._lock:
            if not self._child or self._child.poll() is not None:
                self.close()
                self._child = _start()
            child = self._child
            assert child.stdin and child.stdout
            try:
                _send(child.stdin, message)
                return cast(tuple[bool, str], marshal.loads(_receive(child.stdout)))
            except (EOFError, BrokenPipeError):
                if (status := child.wait()) == -signal.SIGPROF:
                    raise Overrun(f"the chat template was stopped after {_seconds(message):.0f} s") from None
                raise Overrun(f"the chat template's process ended with status {status}") from None
            except BaseException:
                self.close()  # or the next caller would get this one's answer
                raise

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


_renderer = _Renderer()
atexit.register(_renderer.close)
os.register_at_fork(after_in_child=_renderer.forget)


def render(source: str, variables: dict[str, Any] | None = None) -> tuple[bool, str]:
    """As `run_template` does. Raises Overrun."""
    try:
        message = marshal.dumps((source, variables))
    except ValueError:  # Only a caller in Python can give objects of its own, and they cannot travel.
        from stoker.chat.sandbox import run_template

        return run_template(source, variables)
    return _renderer.ask(message)


def _start() -> subprocess.Popen[bytes]:
    # An application may have found its packages by editing sys.path. The working folder may be a checkpoint's.
    path = [each for each in sys.path if isinstance(each, str) and each not in ("", os.getcwd())]
    path.append(str(Path(__file__).parents[2]))
    command = [sys.executable, "-P", "-c", f"import sys; sys.path += {path!r}; from {__name__} import main; main()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)


def _seconds(message: bytes) -> float:
    return SECONDS + _SECONDS_A_BYTE * len(message)


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    if len(header := pipe.read(8)) < 8:
        raise EOFError
    return pipe.read(int.from_bytes(header))


def main() -> None:
    from stoker.chat.sandbox import run_template

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process, while the server drains
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with suppress(EOFError, BrokenPipeError):
        while message := _receive(sys.stdin.buffer):
            allowance = _BYTES_A_BYTE * len(message)
            with suppress(ValueError):  # the limit is lower already
                resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY + allowance, ceiling))
            signal.setitimer(signal.ITIMER_PROF, _seconds(message))  # the kernel then ends this process
            ok, text = run_template(*marshal.loads(message))
            signal.setitimer(signal.ITIMER_PROF, 0)
            fits = len(text) <= _TEXT + allowance
            _send(sys.stdout.buffer, marshal.dumps((ok, text) if fits else (False, "it writes too much text")))
