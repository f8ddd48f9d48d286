"""Processes that end when the control process does, however it ends. `child.py` is their side."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from stoker.errors import ConfigError, StokerError
from stoker.fleet.deployer import Log
from stoker.system.locks import try_lock

_READY = re.compile(r"Ready: serving .* at (http://\S+)/v1")
_LEFTOVER_SECONDS = 60


class Child:
    """`url` is set once a server is ready."""

    def __init__(self, process: subprocess.Popen[bytes], log: Log) -> None:
        self.url: str | None = None
        self.pid, self._process, self._log = process.pid, process, log
        self._outcome: dict[str, Any] = {}
        self._settled, self.ended = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, name=f"child-{self.pid}", daemon=True).start()

    def result(self) -> Any:
        self.ended.wait()
        if "result" not in self._outcome:
            raise StokerError(self.cause)
        return self._outcome["result"]

    def wait_until_ready(self, seconds: float) -> str:
        """The server's URL. One that is not ready in time is killed."""
        in_time = self._settled.wait(seconds)
        if self.url is None:
            self.kill()
            raise StokerError(self.cause if in_time else f"not ready after {seconds:g} s; see --deploy-timeout")
        return self.url

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()
        self.ended.wait()

    @property
    def cause(self) -> str:
        """Of its end."""
        code = self._process.returncode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        return str(self._outcome.get("error", f"the process {how}"))

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _follow(self) -> None:
        # A GPU's engine is a process of its own, and would keep the pipes open.
        reader = threading.Thread(target=self._read, name=f"output-{self.pid}", daemon=True)
        reader.start()
        self._process.wait()
        self._kill_group()
        reader.join(_LEFTOVER_SECONDS)
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self.ended.set()
        self._settled.set()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for data in output:
                if data.startswith(b"\x1e"):
                    with suppress(msgspec.DecodeError):  # cut short by a kill
                        self._outcome = msgspec.json.decode(data[1:])
                elif line := data.decode(errors="replace").rstrip():
                    with suppress(Exception):  # with the database away, a full pipe must not stall a server
                        self._log(line)
                    if not self.url and (ready := _READY.fullmatch(line)):
                        self.url = ready[1]
                        self._settled.set()


class Children:
    def __init__(self, lock: BinaryIO) -> None:
        self._lock = lock

    def start(self, job: str, name: str, order: object, log: Log, variables: Mapping[str, str] = {}) -> Child:
        """`order` goes through a pipe, since it may hold a key. `name` is only for `ps` to show."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("STOKER_", "AWS_"))}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stoker.fleet.child", job, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**inherited, "HF_HUB_DISABLE_PROGRESS_BARS": "1", **variables},
            pass_fds=[self._lock.fileno()],
            start_new_session=True,
        )
        child = Child(process, log)
        with suppress(OSError, ValueError):  # it has died already, as its result will say
            assert process.stdin
            process.stdin.write(msgspec.json.encode(order) + b"\n")
            process.stdin.flush()
        return child

    def serve(
        self, name: str, settings: Mapping[str, Any], log: Log, variables: Mapping[str, str] = {}
    ) -> tuple[Child, str]:
        """A `stoker serve` on loopback, and the key that keeps the machine's other users out of it."""
        key = secrets.token_urlsafe()
        own = {"host": "127.0.0.1", "port": 0, "api_key": key, "log_format": "text", "log_requests": False}
        return self.start("serve", name, {**settings, **own}, log, variables), key


@contextmanager
def open_children(home: Path) -> Iterator[Children]:
    """Each child inherits a lock, so this returns only when those of an earlier control process have all gone."""
    path, deadline = home / "children.lock", time.monotonic() + _LEFTOVER_SECONDS
    while not (lock := try_lock(path)):
        if time.monotonic() > deadline:
            raise ConfigError(f"processes of an earlier fleet still hold {path}; end them first")
        time.sleep(0.05)
    with lock:
        yield Children(lock)
