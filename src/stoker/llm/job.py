"""Requests that are checked, submitted, read and aborted together."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from stoker.chat.reply_check import ReplyCheck
from stoker.chat.request import ChatRequest, ReplyReader
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Delta, Event, Failed, Group, Prefilled, Request
from stoker.errors import DeadEndError, EngineError, InvalidReplyError
from stoker.llm.results import Completion, as_completion


class Job:
    """The engine's thread appends events to a log, and one reader follows it, so no lock is needed."""

    def __init__(
        self, engine: AnyEngine, requests: Sequence[Request], *, fork: bool = False, validate: bool = True
    ) -> None:
        """Raises RequestError if any prompt or parameter is bad, so that nothing runs unless all of it can.

        With `fork`, the prefix that the prompts share is computed once, whatever the prefix cache can hold.
        With `validate`, a reply that breaks its schema fails the job.
        """
        self.id = uuid.uuid4().hex
        group = Group(self.id, len(requests)) if fork and len(requests) > 1 else None
        self.requests = [
            replace(each, id=f"{self.id}-{index}", group=group, prompt_index=index)
            for index, each in enumerate(requests)
        ]
        for request in self.requests:
            engine.check(request)
        self.discarded_tokens = 0  # of replies that were sampled and not kept
        self.partial_calls = False  # a reader that shows calls as they are written sets this first
        self._engine = engine
        self._log: list[tuple[int, Prefilled | Delta]] = []
        self._checks = _checks_of(requests) if validate else [None] * len(requests)
        self._invalid: dict[int, str] = {}  # by request, how its reply broke its schema
        self._readers: dict[tuple[int, int], ReplyReader] = {}  # by request and choice
        self._parsed: list[tuple[int, Prefilled | Delta]] = []  # the log, as far as the reader has come
        self._read = self._taken = 0
        self._open_choices = sum(request.params.n for request in self.requests)
        self._failure: Failed | None = None

    @contextmanager
    def running(self, wake: Callable[[], object], *, each_event: bool) -> Iterator[None]:
        """Submit the requests, and abort what is left of them on the way out.

        `wake` is called on the engine's thread: once when the job ends or, with `each_event`, at every event.
        """
        try:
            with ExitStack() as encoding:
                for index, request in enumerate(self.requests):
                    sink = partial(self._record, index, wake, each_event)
                    if isinstance(request, ChatRequest) and request.submitting:
                        encoding.enter_context(request.submitting(self._engine, request, sink))
                    else:
                        self._engine.submit(request, sink)
                yield
        finally:
            if self._open_choices:
                for request in self.requests:
                    self._engine.abort(request.id)

    def run(self) -> None:
        """Returns once it has ended."""
        ended = threading.Event()
        with self.running(ended.set, each_event=False):
            if self.requests:
                ended.wait()

    @property
    def ended(self) -> bool:
        return self._failure is not None or bool(self._invalid) or not self._open_choices

    @property
    def failure(self) -> EngineError | None:
        if self._failure:
            return (DeadEndError if self._failure.dead_end else EngineError)(self._failure.message)
        if any(self._checks):
            self._parse()
        if not self._invalid:
            return None
        return InvalidReplyError(next(iter(self._invalid.values())), [] if self._open_choices else self._gather())

    @property
    def events(self) -> Sequence[tuple[int, Prefilled | Delta]]:
        """All that the engine has sent so far, each with its request's index."""
        return self._log

    @property
    def exhausted(self) -> bool:
        """Whether the job has ended and `take` has given all its events."""
        return self.ended and self._read == len(self._log) and self._taken == len(self._parsed)

    def take(self) -> list[tuple[int, Prefilled | Delta]]:
        """The events since the last call, each with its request's index."""
        events = self._parse()[self._taken :]
        self._taken += len(events)
        return events

    def raise_if_failed(self) -> None:
        if failure := self.failure:
            raise failure

    def completions(self) -> list[Completion]:
        """The results of a job that has ended. Raises EngineError if it failed."""
        self.raise_if_failed()
        return [each for each in self._gather() if each]

    def probed(self) -> list[Prefilled]:
        """Each request's first event, which holds what its probe read. Raises EngineError if the job failed."""
        self.raise_if_failed()
        firsts = {index: event for index, event in self._log if isinstance(event, Prefilled)}
        return [firsts[index] for index in range(len(self.requests))]

    def _gather(self) -> list[Completion | None]:
        events: list[list[Prefilled | Delta]] = [[] for _ in self.requests]
        for index, event in self._parse():
            events[index].append(event)
        return [
            None if at in self._invalid else as_completion(self.requests[at], each) for at, each in enumerate(events)
        ]

    def _parse(self) -> list[tuple[int, Prefilled | Delta]]:
        """On the reader's thread, so that the engine's does none of it."""
        for index, event in self._log[self._read :]:
            self._read += 1
            if index in self._invalid:
                continue
            if isinstance(event, Prefilled):
                self._parsed.append((index, event))
                continue
            try:
                self._parsed.append((index, self._reader(index, event.choice_index).read(event)))
            except InvalidReplyError as error:
                self._invalid[index] = str(error)
        return self._parsed

    def _reader(self, index: int, choice: int) -> ReplyReader:
        if (index, choice) not in self._readers:
            request = self.requests[index]
            reply_format = request.reply_format if isinstance(request, ChatRequest) else None
            self._readers[index, choice] = ReplyReader(reply_format, self._checks[index], self.partial_calls)
        return self._readers[index, choice]

    def _record(self, index: int, wake: Callable[[], object], each_event: bool, event: Event) -> None:
        if self.ended:
            return
        if isinstance(event, Failed):
            self._failure = event
        else:
            self._log.append((index, event))
            if isinstance(event, Delta) and event.finish_reason:
                self._open_choices -= 1
        if each_event or self.ended:
            wake()


def _checks_of(requests: Sequence[Request]) -> list[ReplyCheck | None]:
    """Requests with the same schema share a check, and so its allowance of time."""
    schemas = {id(schema): schema for each in requests if (schema := each.params.json_schema) is not None}
    shared = {key: ReplyCheck(schema) for key, schema in schemas.items()}
    own = (each.check if isinstance(each, ChatRequest) else None for each in requests)
    return [check or shared.get(id(each.params.json_schema)) for check, each in zip(own, requests, strict=True)]
