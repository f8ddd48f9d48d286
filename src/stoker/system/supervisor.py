"""Starting a child again once it has ended: on demand, or at once and with growing pauses."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from stoker.errors import StokerError
from stoker.system.children import Child, ChildError, LimitError, Link, SilenceError

_RECENT_SECONDS = 600

Answer = Callable[[bytearray], bytes]


class Service:
    """A child that answers one message at a time, with the function that `prepare(*arguments)` returns there.

    It starts on first use, and again after it has ended. It ends when nothing refers to this.
    """

    def __init__(self, name: str, prepare: Callable[..., Answer], *arguments: object) -> None:
        self._name, self._arguments = name, (prepare, *arguments)
        self._forget()
        _services.add(self)

    def ask(self, message: bytes, seconds: float) -> bytearray:
        """If the child dies, a new one is asked once. Raises ChildError."""
        with self._lock:
            try:
                return self._running().ask(message, seconds)
            except (SilenceError, LimitError):
                raise  # a second try would take as long
            except ChildError:
                return self._running().ask(message, seconds)

    def stop(self) -> None:
        self._stopping.close()

    def _running(self) -> Child:
        if not self.child or self.child.status is not None:
            self.stop()
            self.child = Child(self._name, _serve, *self._arguments)
            self._stopping.callback(weakref.finalize(self, self.child.stop))
        return self.child

    def _forget(self) -> None:
        self.child: Child | None = None
        self._lock, self._stopping = threading.Lock(), ExitStack()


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
