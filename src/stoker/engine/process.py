"""An engine in a supervised child process. An illegal address poisons a CUDA context until its process ends."""

import atexit
import logging
import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from queue import SimpleQueue
from typing import Any

from stoker.engine import process_messages as messages
from stoker.engine.cache.blocks import CacheLimit
from stoker.engine.interface import Stats
from stoker.engine.request import Delta, Event, Failed, Request
from stoker.errors import EngineError, StokerError
from stoker.system.children import how_it_ended, spawn
from stoker.system.progress import Advance, Progress, no_progress

log = logging.getLogger("stoker")
_DYING_SECONDS = 1.0
_RESTARTS = 3
_RESTART_WINDOW_SECONDS = 600
_RESTART_PAUSE_SECONDS = 1.0  # for the driver to take back the last process's memory
_CLOSE_SECONDS = 10.0


class Child:
    def __init__(self, start: messages.Start) -> None:
        first = pickle.dumps(start)
        self._process, self._link = spawn("stoker.engine.process_host", own_session=True)
        self.pid = self._process.pid
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(first)
        self._ending, self._gone = threading.Lock(), False
        threading.Thread(target=self._write, name="stoker-submitter", daemon=True).start()

    def post(self, message: messages.Submit | messages.Call | None) -> None:
        """Never waits for the child. None asks it to close."""
        self._outbox.put(pickle.dumps(message))

    def receive(self) -> messages.Report:
        """Passes on its log lines. If the process has died, the report says how."""
        if (data := self._link.receive()) is None:
            status = self.end(_DYING_SECONDS)
            return messages.Report([], [], None, EngineError(f"the engine's process {how_it_ended(status)}"))
        report: messages.Report = pickle.loads(data)
        for note in report.notes:
            if isinstance(note, messages.Logged):
                log.log(note.level, "%s", note.text)
        return report

    def wait_until_ready(self, progress: Progress) -> tuple[messages.Ready, messages.Report]:
        advances: list[Advance] = []
        with ExitStack() as stage:
            while True:
                report = self.receive()
                if report.ended:
                    raise report.ended
                for note in report.notes:
                    match note:
                        case messages.ProgressStarted(name, total):
                            advances.append(stage.enter_context(progress(name, total)))
                        case messages.Advanced(None):
                            stage.close()
                        case messages.Advanced(int(amount)):
                            advances[-1](amount)
                        case messages.Ready():
                            return note, report

    def end(self, patience: float = 0.0) -> int:
        """Waits that long for it to exit, then kills it and all that it started. Returns its status."""
        with self._ending:
            if not self._gone:
                try:
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(patience)
                finally:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(self.pid, signal.SIGKILL)
                    self._gone = True
                    self._outbox.put(None)
                    self._link.close()
            return self._process.wait()

    def _write(self) -> None:
        while message := self._outbox.get():
            self._link.send(message)


@dataclass(slots=True)
class _Open:
    id: str
    sink: Callable[[Event], None]
    choices: int


class ProcessEngine:
    """An `AnyEngine`. It is made once `load` has succeeded in the child. `extras` is what else that gave."""

    max_model_len: int
    vocab_size: int
    uses_marks: bool
    defaults: Mapping[str, float]  # the model's own sampling settings

    def __init__(self, load: messages.Load, progress: Progress = no_progress) -> None:
        self._load = load
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._tickets = count()
        self._open: dict[int, _Open] = {}
        self._ticket_of: dict[str, int] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._down: str | None = None
        self._stats = Stats()
        self.extras = self._start(log.getEffectiveLevel(), progress)
        self._supervisor = threading.Thread(target=self._supervise, name="stoker-supervisor", daemon=True)
        self._supervisor.start()
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        return self._down is None

    @property
    def pid(self) -> int:
        return self._child.pid

    def check(self, request: Request) -> None:
        self._check(request)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        self.check(request)
        with self._lock:
            ticket = self._ticket()
            if request.id not in self._ticket_of:
                self._child.post(messages.Submit(ticket, request))
                self._open[ticket], self._ticket_of[request.id] = _Open(request.id, sink, request.params.n), ticket
                return
        sink(Failed(f"a request with the id {request.id!r} is already running"))

    def abort(self, request_id: str) -> None:
        with self._lock:
            if request_id in self._ticket_of:
                del self._open[self._ticket_of.pop(request_id)]
                self._child.post(messages.Call(None, "abort", (request_id,)))

    def stats(self) -> Stats:
        """As the child last reported them. They start again with each child."""
        return self._stats

    def limit_cache(self, limit: CacheLimit) -> None:
        self._child.post(messages.Call(None, "limit_cache", (limit,)))

    def flush_cache(self) -> None:
        self._call("flush_cache")

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            child, running = self._child, self.healthy
            self._closed.set()
            child.post(None)
            self._down = "the engine was closed"
        child.end(_CLOSE_SECONDS if running else 0)
        if threading.current_thread() is not self._supervisor:
            self._supervisor.join()

    def _call(self, method: str, *arguments: Any) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            ticket = self._ticket()
            self._child.post(messages.Call(ticket, method, arguments))
            self._calls[ticket] = answer
        return None if threading.current_thread() is self._supervisor else answer.result()

    def _ticket(self) -> int:
        if self._down:
            raise EngineError(self._down)
        return next(self._tickets)

    def _start(self, log_level: int, progress: Progress) -> Any:
        with self._lock:
            if self._closed.is_set():
                return None
            self._child = child = Child(messages.Start(self._load, log_level))
        try:
            ready, report = child.wait_until_ready(progress)
        except BaseException:
            child.end()
            raise
        with self._lock:
            vars(self).update(ready.attributes)
            self._check, self._stats = ready.check, report.stats or Stats()
            if not self._closed.is_set():
                self._down = None
        return ready.extras

    def _supervise(self) -> None:
        restarts: list[float] = []
        reason = self._relay()
        while not self._closed.is_set():
            restarts = [each for each in restarts if time.monotonic() - each < _RESTART_WINDOW_SECONDS]
            if len(restarts) == _RESTARTS:
                self._down = f"{reason}; it was restarted {_RESTARTS} times, and stays down"
                log.error("%s", self._down)
                return
            restarts.append(time.monotonic())
            log.error("%s; restarting it (%d of %d)", reason, len(restarts), _RESTARTS)
            self._closed.wait(_RESTART_PAUSE_SECONDS)
            try:
                self._start(max(logging.WARNING, log.getEffectiveLevel()), no_progress)
            except (StokerError, OSError) as error:
                reason = f"the engine could not be restarted: {error}"
            else:
                reason = self._relay()

    def _relay(self) -> str:
        """Passes on what the child reports until it ends, and returns why it did."""
        while True:
            report = self._child.receive()
            self._stats = report.stats or self._stats
            if report.ended:
                with self._lock:  # before any request hears of it
                    self._down = self._down or str(report.ended)
            for ticket, kind, values in report.events:
                self._deliver(ticket, kind(*values))
            for note in report.notes:
                if isinstance(note, messages.Answer):
                    with self._lock:
                        answer = self._calls.pop(note.ticket)
                    answer.set_exception(note.error) if note.error else answer.set_result(note.result)
            if report.ended:
                return self._fail_all()

    def _deliver(self, ticket: int, event: Event) -> None:
        with self._lock:
            if (request := self._open.get(ticket)) is None:
                return
            if isinstance(event, Delta) and event.finish_reason:
                request.choices -= 1
            if isinstance(event, Failed) or not request.choices:
                del self._open[ticket], self._ticket_of[request.id]
        try:
            request.sink(event)
        except Exception:
            log.exception("a request's receiver failed")
            self.abort(request.id)

    def _fail_all(self) -> str:
        with self._lock:
            reason, requests, calls = str(self._down), self._open, self._calls
            self._open, self._ticket_of, self._calls = {}, {}, {}
        self._stats = replace(self._stats, running=0, waiting=0)
        for request in requests.values():
            with suppress(Exception):
                request.sink(Failed(reason))
        for answer in calls.values():
            answer.set_exception(EngineError(reason))
        self._child.end()
        return reason
