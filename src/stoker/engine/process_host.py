"""The child's side of `ProcessEngine`."""

import gc
import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stoker.engine import process_messages as messages
from stoker.engine.engine import Engine
from stoker.engine.request import Event, Failed
from stoker.errors import EngineError, StokerError
from stoker.system.children import Link, on_giving_up
from stoker.system.progress import Advance

log = logging.getLogger("stoker")

_ATTRIBUTES = ("max_model_len", "vocab_size", "uses_marks", "defaults")
_QUIET_SECONDS = 0.2  # between looks at the engine's health and counters while it has no events


class _Reporter(logging.Handler):
    """Sends from its own thread, which runs when the engine lets go of the GIL, so a step's events go together."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.engine: Engine | None = None
        self.closing = False
        self._link = link
        self._events: deque[messages.FlatEvent] = deque()
        self._notes: deque[messages.Note] = deque()
        self._ended: StokerError | None = None
        self._news = threading.Event()
        threading.Thread(target=self._run, name="stoker-reporter", daemon=True).start()

    def event(self, ticket: int, event: Event) -> None:
        self._events.append(messages.flatten(ticket, event))
        if not self._news.is_set():
            self._news.set()

    def note(self, note: messages.Note) -> None:
        self._notes.append(note)
        self._news.set()

    def end(self, error: StokerError) -> None:
        self._ended = self._ended or error
        self._news.set()

    def emit(self, record: logging.LogRecord) -> None:
        self.note(messages.Logged(record.levelno, self.format(record)))

    @contextmanager
    def progress(self, stage: str, total: int) -> Iterator[Advance]:
        self.note(messages.ProgressStarted(stage, total))
        try:
            yield lambda amount: self.note(messages.Advanced(amount))
        finally:
            self.note(messages.Advanced(None))

    def _run(self) -> None:
        try:
            self._report()
        except Exception as error:
            self._link.send(pickle.dumps(messages.Report([], [], None, EngineError(f"cannot report: {error!r}"))))
        os._exit(1)  # other threads may be stuck in a device's driver

    def _report(self) -> None:
        reported = ended = None
        while not ended:
            self._news.wait(_QUIET_SECONDS)
            self._news.clear()
            events = [self._events.popleft() for _ in range(len(self._events))]
            engine = self.engine
            if engine and engine.ended and not self.closing:
                self.end(EngineError(engine.ended))
            if engine and engine.stuck:
                self.end(EngineError("a step of the engine hung"))
            ended = self._ended
            notes = [self._notes.popleft() for _ in range(len(self._notes))]
            stats = engine.stats() if engine else None
            if events or notes or ended or stats != reported:
                self._link.send(pickle.dumps(messages.Report(events, notes, stats, ended)))
                reported = stats


def main(link: Link, pickled_load: bytes, log_level: int) -> None:
    reporter = _Reporter(link)
    on_giving_up(lambda reason: reporter.end(EngineError(reason)))
    log.setLevel(log_level)
    log.addHandler(reporter)
    log.propagate = False
    try:
        engine, extras = pickle.loads(pickled_load)(reporter.progress)
    except Exception as error:
        reporter.end(_for_the_user(error, "the model failed to load"))
        threading.Event().wait()
    gc.freeze()  # a full collection would visit all of PyTorch, in the middle of a step
    reporter.engine = engine
    reporter.note(messages.Ready({name: getattr(engine, name) for name in _ATTRIBUTES}, engine.checker, extras))
    while (data := link.receive()) and (message := pickle.loads(data)):
        if isinstance(message, messages.Submit):
            _submit(engine, message, reporter)
        elif message.ticket is None:
            getattr(engine, message.method)(*message.arguments)
        else:
            threading.Thread(target=_answer, args=(engine, message, reporter), daemon=True).start()
    reporter.closing = True
    engine.close()
    gc.unfreeze()  # or Triton reports leaks at exit


def _submit(engine: Engine, message: messages.Submit, reporter: _Reporter) -> None:
    try:
        engine.submit(message.request, partial(reporter.event, message.ticket))
    except Exception as error:
        reporter.event(message.ticket, Failed(str(_for_the_user(error, "the request could not be started"))))


def _answer(engine: Engine, call: messages.Call, reporter: _Reporter) -> None:
    assert call.ticket is not None
    try:
        reporter.note(messages.Answer(call.ticket, getattr(engine, call.method)(*call.arguments)))
    except Exception as error:
        reporter.note(messages.Answer(call.ticket, None, _for_the_user(error, f"{call.method} failed")))


def _for_the_user(error: Exception, what: str) -> StokerError:
    if isinstance(error, StokerError):
        return error
    log.error(what, exc_info=error)
    return EngineError(f"{what}: {error!r}")
