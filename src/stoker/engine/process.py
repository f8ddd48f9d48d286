"""An engine in a supervised child process. An illegal address poisons a CUDA context until its process ends."""

import atexit
import logging
import pickle
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from queue import SimpleQueue
from typing import Any

from stoker.engine import process_host
from stoker.engine import process_messages as messages
from stoker.engine.cache.blocks import CacheLimit
from stoker.engine.interface import Stats
from stoker.engine.request import Delta, Event, Failed, Request
from stoker.errors import EngineError
from stoker.system.children import Child, ChildError
from stoker.system.progress import Advance, Progress, no_progress
from stoker.system.supervisor import Backoff, keep_running

log = logging.getLogger("stoker")
_RESTARTS = 3
_RESTART_PAUSE_SECONDS = 1.0  # for the driver to take back the last process's memory
_CLOSE_SECONDS = 10.0


class _Host:
    """The engine's process, from its parent's side."""

    def __init__(self, load: messages.Load, log_level: int) -> None:
        main, work = process_host.main, pickle.dumps(load)
        self.child = Child("the engine's process", main, work, log_level, callers_code=True, restless=True)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        threading.Thread(target=self._write, name="stoker-submitter", daemon=True).start()

    def post(self, message: messages.Submit | messages.Call | None) -> None:
        """Never waits for the child. None asks it to close."""
        self._outbox.put(pickle.dumps(message))

    def receive(self) -> messages.Report:
        """Passes on its log lines. If the process has died, the report says how."""
        try:
            report: messages.Report = pickle.loads(self.child.ask())
        except ChildError as error:
            return messages.Report([], [], None, error)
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

    def stop(self, grace: float = 0.0) -> None:
        self.child.stop(grace)
        self._outbox.put(None)

    def _write(self) -> None:
        while message := self._outbox.get():
            self.child.link.send(message)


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
        return self._down is None and not self._host.child.stalled

    @property
    def pid(self) -> int:
        return self._host.child.pid

    def check(self, request: Request) -> None:
        self._check(request)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        self.check(request)
        with self._lock:
            ticket = self._ticket()
            if request.id not in self._ticket_of:
                self._host.post(messages.Submit(ticket, request))
                self._open[ticket], self._ticket_of[request.id] = _Open(request.id, sink, request.params.n), ticket
                return
        sink(Failed(f"a request with the id {request.id!r} is already running"))

    def abort(self, request_id: str) -> None:
        with self._lock:
            if request_id in self._ticket_of:
                del self._open[self._ticket_of.pop(request_id)]
                self._host.post(messages.Call(None, "abort", (request_id,)))

    def stats(self) -> Stats:
        """As the child last reported them. They start again with each child."""
        return self._stats

    def limit_cache(self, limit: CacheLimit) -> None:
        self._host.post(messages.Call(None, "limit_cache", (limit,)))

    def flush_cache(self) -> None:
        self._call("flush_cache")

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            host, running = self._host, self.healthy
            self._closed.set()
            host.post(None)
            self._down = "the engine was closed"
        host.stop(_CLOSE_SECONDS if running else 0)
        if threading.current_thread() is not self._supervisor:
            self._supervisor.join()

    def _call(self, method: str, *arguments: Any) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            ticket = self._ticket()
            self._host.post(messages.Call(ticket, method, arguments))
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
            self._host = host = _Host(self._load, log_level)
        try:
            ready, report = host.wait_until_ready(progress)
        except BaseException:
            host.stop()
            raise
        with self._lock:
            vars(self).update(ready.attributes)
            self._check, self._stats = ready.check, report.stats or Stats()
            if not self._closed.is_set():
                self._down = None
        return ready.extras

    def _supervise(self) -> None:
        def announce(cause: str, number: int, pause: float) -> None:
            log.error("%s; restarting it (%d of %d)", cause, number, _RESTARTS)

        def restart() -> None:
            self._start(max(logging.WARNING, log.getEffectiveLevel()), no_progress)

        backoff = Backoff([_RESTART_PAUSE_SECONDS] * _RESTARTS, gives_up=True)
        if cause := keep_running(self._relay, restart, backoff, self._closed, announce):
            self._down = f"{cause}; it was restarted {_RESTARTS} times, and stays down"
            log.error("%s", self._down)

    def _relay(self) -> str:
        """Passes on what the child reports until it ends, and returns why it did."""
        while True:
            report = self._host.receive()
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
        self._host.stop()
        return reason
