"""Keeps one deployment's server running."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx2

from stoker.errors import StokerError
from stoker.fleet.children import Child
from stoker.fleet.deployer import Address, Log

_HEALTH_SECONDS, _HEALTH_PATIENCE, _HEALTH_FAILURES = 5.0, 10.0, 3
_LONGEST_PAUSE = 60.0  # a server that lasts this long is restarted without one


class Supervisor:
    """A first start that fails is final. After that, a server that dies or stops answering is started again."""

    def __init__(self, launch: Callable[[], tuple[Child, str]], timeout: float, log: Log) -> None:
        self._launch, self._timeout, self._log = launch, timeout, log
        self._serving: tuple[Child, Address] | None = None
        self._child: Child | None = None
        self._failure: str | None = None
        self._stopped = threading.Event()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    @property
    def address(self) -> Address | None:
        serving = self._serving
        return serving[1] if serving and not serving[0].ended.is_set() else None

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.address or self._failure, self._timeout + _LONGEST_PAUSE)
            if not self.address:
                raise StokerError(self._failure or "it keeps failing to restart")

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            child, self._serving = self._child, None
        if child:
            child.kill()
        self._thread.join()

    def _run(self) -> None:
        failure = "it was stopped"
        try:
            self._start()
            self._keep_running()
        except StokerError as error:
            failure = str(error)
        finally:
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _start(self) -> None:
        with self._changed:
            if self._stopped.is_set():
                return
            try:
                self._child, key = self._launch()
            except OSError as error:
                raise StokerError(f"cannot start a process: {error.strerror}") from None
        address = Address(self._child.wait_until_ready(self._timeout), key)
        with self._changed:
            self._serving = self._child, address
            self._changed.notify_all()

    def _keep_running(self) -> None:
        pause = 0.0
        while serving := self._serving:
            began, cause = time.monotonic(), _watch(*serving)
            pause = 0.0 if time.monotonic() - began > _LONGEST_PAUSE else pause
            while not self._stopped.is_set():
                with suppress(Exception):  # the database may be away too
                    self._log(f"Restarting in {pause:g} s: {cause}")
                self._stopped.wait(pause)
                pause = min(_LONGEST_PAUSE, 2 * pause or 1.0)
                try:
                    self._start()
                    break
                except StokerError as error:
                    cause = str(error)
            else:
                return


def _watch(child: Child, address: Address) -> str:
    """Returns once it has ended, with the cause."""
    failures = 0
    with httpx2.Client(timeout=_HEALTH_PATIENCE, trust_env=False, verify=False) as http:  # plain HTTP, on loopback
        while not child.ended.wait(_HEALTH_SECONDS):
            failures += 1
            with suppress(httpx2.HTTPError):
                failures = 0 if http.get(f"{address.url}/health").is_success else failures
            if failures >= _HEALTH_FAILURES:
                child.kill()
                return f"it failed {failures} health checks in a row"
    return child.cause
