"""The control process's children: each does one job, such as serving a model or quantising one."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from stoker.config import ServerConfig
from stoker.errors import ConfigError, StokerError
from stoker.fleet.deployer import Log
from stoker.system.children import Child, Link, SilenceError
from stoker.system.files import try_lock

_LEFTOVER_SECONDS = 60
_EXIT_SECONDS = 60  # for a child that has given its result, and may still be printing

Work = Callable[..., object]


class Job:
    """A child that sends its `result` or an `error`. A server first sends its `url`, once it listens."""

    def __init__(self, child: Child) -> None:
        self._child, self.ended, self.kill = child, child.ended, child.stop

    def result(self) -> Any:
        result = self._next("result")
        self._child.stop(_EXIT_SECONDS)
        return result

    def wait_until_ready(self, seconds: float) -> str:
        """The server's URL. One that is not ready in time is killed."""
        try:
            return str(self._next("url", seconds))
        except SilenceError:
            raise StokerError(f"not ready after {seconds:g} s; see --deploy-timeout") from None

    def cause(self) -> str:
        """Of its end."""
        try:
            self.result()
        except StokerError as error:
            return str(error)
        return self._child.ending

    def _next(self, kind: str, seconds: float | None = None) -> Any:
        try:
            said = msgspec.json.decode(self._child.ask(seconds=seconds))
        except msgspec.DecodeError:
            said = {"error": "its result has a number that is not finite"}
        if kind in said:
            return said[kind]
        self._child.stop(_EXIT_SECONDS)
        raise StokerError(said.get("error", self._child.ending))


class Children:
    def __init__(self, lock: BinaryIO) -> None:
        self._lock = lock

    def start(
        self, work: Work, name: str, order: Mapping[str, Any], log: Log, variables: Mapping[str, str] = {}
    ) -> Job:
        """The child calls `work(**order)`. `name` is only for `ps` to show."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("STOKER_", "AWS_"))}
        variables = {**inherited, "HF_HUB_DISABLE_PROGRESS_BARS": "1", **variables}
        locks = [self._lock.fileno()]
        child = Child("the process", _work, work, order, label=name, variables=variables, inherits=locks, output=log)
        return Job(child)

    def serve(
        self, name: str, settings: Mapping[str, Any], log: Log, variables: Mapping[str, str] = {}
    ) -> tuple[Job, str]:
        """A `stoker serve` on loopback, and the key that keeps the machine's other users out of it."""
        key = secrets.token_urlsafe()
        own = {"host": "127.0.0.1", "port": 0, "api_key": key, "log_format": "text", "log_requests": False}
        return self.start(_serve, name, {**settings, **own}, log, variables), key


def _work(link: Link, work: Work, order: Mapping[str, Any]) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("stoker").setLevel(logging.INFO)
    try:
        _say(link, result=msgspec.to_builtins(work(link, **order) if work is _serve else work(**order)))
    except StokerError as error:
        _say(link, error=str(error).encode(errors="replace").decode())


def _serve(link: Link, **given: Any) -> None:
    from stoker.server.startup import serve

    settings: Any = {name: tuple(each) if type(each) is list else each for name, each in given.items()}
    serve(ServerConfig(**settings), on_listening=lambda url: _say(link, url=url))


def _say(link: Link, **message: object) -> None:
    link.send(json.dumps(message).encode())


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
