"""Starting a child again once it has ended: on demand, or at once and with growing pauses."""

import math
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from stoker.errors import StokerError
from stoker.system.children import Child, ChildError, LimitError, Link, SilenceError

_RECENT_SECONDS = 600
_DOUBT_SECONDS = 15  # then it is tried again, or a balancer that sent no more requests would never learn better

Answer = Callable[[bytearray], bytes]


class Service:
    """Children that each answer one message at a time, with the function that `prepare(*arguments)` returns there.

    One starts whenever none is free, so callers bound their number. They end when nothing refers to this.
    """

    def __init__(self, name: str, prepare: Callable[..., Answer], *arguments: object) -> None:
        self._name, self._arguments = name, (prepare, *arguments)
        self.children: list[Child] = []
        self._free: list[Child] = []
        self._stops, self._failed_at = 0, -math.inf
        weakref.finalize(self, _stop_all, self.children)
        _services.add(self)

    @property
    def trouble(self) -> str | None:
        """Why it may not answer just now."""
        if any(child.stalled for child in list(self.children)):
            return f"{self._name} has stalled"
        return f"{self._name} keeps failing" if time.monotonic() - self._failed_at < _DOUBT_SECONDS else None

    def ask(self, message: bytes, seconds: float) -> bytearray:
        """If the child dies or hangs, a new one is asked once. Raises ChildError."""
        stops = self._stops
        try:
            return self._ask(self._free_child() or self._new_child(), message, seconds)
        except (SilenceError, LimitError):
            raise  # a second try would take as long
        except ChildError:
            if self._stops != stops:
                raise
        try:
            return self._ask(self._new_child(), message, seconds)
        except ChildError as error:
            if not isinstance(error, LimitError):
                self._failed_at = time.monotonic()
            raise

    def stop(self) -> None:
        """Whoever is asking gets a ChildError. The next to ask starts a child again."""
        self._stops += 1
        _stop_all(self.children)

    def _ask(self, child: Child, message: bytes, seconds: float) -> bytearray:
        answer = child.ask(message, seconds)
        self._failed_at = -math.inf
        self._free.append(child)
        return answer

    def _free_child(self) -> Child | None:
        with suppress(IndexError):
            while (child := self._free.pop()).status is not None:
                child.stop()
            return child
        return None

    def _new_child(self) -> Child:
        for ended in [each for each in self.children if each.status is not None]:
            with suppress(ValueError):  # another thread has done the same
                self.children.remove(ended)
        try:
            self.children.append(child := Child(self._name, _serve, *self._arguments, restless=True, label=self._name))
        except OSError as error:
            raise ChildError(f"{self._name} could not be started: {error.strerror}") from None
        return child

    def _forget(self) -> None:
        self.children.clear()
        self._free.clear()


def trouble() -> str | None:
    """With any service of this process."""
    return next(filter(None, (service.trouble for service in list(_services))), None)


def stop_services() -> None:
    """Those that a thread is waiting for, so that it does not hold up the end of the process."""
    for service in list(_services):
        if any(child.awaited for child in list(service.children)):
            service.stop()


def _stop_all(children: list[Child]) -> None:
    for child in list(children):
        child.stop()


def _serve(link: Link, prepare: Callable[..., Answer], *arguments: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process, while the server drains
    answer = prepare(*arguments)
    while message := link.receive():
        link.send(answer(message))


def _forget_all() -> None:
    for service in _services:
        service._forget()


_services: weakref.WeakSet[Service] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_all)  # a fork starts children of its own


@dataclass(frozen=True)
class Backoff:
    """The seconds before each restart within ten minutes. After the last it gives up, or else repeats that pause."""

    pauses: Sequence[float]
    gives_up: bool = False


def keep_running(
    watch: Callable[[], str],
    restart: Callable[[], object],
    backoff: Backoff,
    stopping: threading.Event,
    announce: Callable[[str, int, float], None],
) -> str | None:
    """Restarts a running child whenever it ends, until `stopping` is set. If it gives up, it returns the last cause.

    `watch` returns once the child has ended, with the cause. `restart` returns once a new one is ready, or raises.
    `announce` takes the cause, the restart's number and the pause before it.
    """
    restarts: list[float] = []
    cause = watch()
    while not stopping.is_set():
        restarts = [each for each in restarts if time.monotonic() - each < _RECENT_SECONDS]
        if backoff.gives_up and len(restarts) == len(backoff.pauses):
            return cause
        pause = backoff.pauses[min(len(restarts), len(backoff.pauses) - 1)]
        restarts.append(time.monotonic())
        announce(cause, len(restarts), pause)
        if stopping.wait(pause):
            break
        try:
            restart()
        except (StokerError, OSError) as error:
            cause = f"a restart failed: {error}"
        else:
            cause = watch()
    return None
