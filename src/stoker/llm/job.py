"""Requests that are checked, submitted, read and aborted together."""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stoker.chat.conversation import Conversation
from stoker.chat.parsing.reply import ReplyFormat, ReplyParser
from stoker.chat.reply_check import ReplyCheck
from stoker.engine.interface import AnyEngine
from stoker.engine.request import (
    Event,
    Failed,
    Generated,
    Group,
    Media,
    Prefilled,
    Probe,
    Reasoning,
    Request,
    SamplingParams,
)
from stoker.errors import EngineError, InvalidReplyError
from stoker.llm.results import Completion, Delta, as_completion, as_delta

Submitting = Callable[[AnyEngine, Request, Callable[[Event], None]], AbstractContextManager[None]]
"""Submits a request once its images are encoded, unless the block has ended by then."""


class Prompt(NamedTuple):
    """The part of a `Request` that a `Model` makes. A reply with a `layout` is parsed."""

    tokens: Sequence[int]
    adapter: int = -1
    marks: Sequence[int] = ()
    reasoning: Reasoning | None = None
    shown_ids: Sequence[int] = ()
    layout: ReplyFormat | None = None
    probe: Probe | None = None
    media: Sequence[Media] = ()
    submitting: Submitting | None = None
    source: Conversation | str = ""  # what a reward model is shown before a reply
    token_types: Sequence[int] = ()
    check: ReplyCheck | None = None  # by default, that of the parameters' `json_schema`

    def request(self, request_id: str, params: SamplingParams, group: Group | None = None, turn: int = 0) -> Request:
        shared = self.adapter, self.marks, self.reasoning, self.shown_ids, self.probe, self.media
        return Request(request_id, self.tokens, params, *shared, group, self.token_types, turn=turn)


class Job:
    """The engine's thread appends events to a log, and one reader follows it, so no lock is needed."""

    def __init__(
        self,
        engine: AnyEngine,
        work: Iterable[tuple[Prompt, SamplingParams]],
        *,
        fork: bool = False,
        validate: bool = True,
    ) -> None:
        """Raises RequestError if any prompt or parameter is bad, so that nothing runs unless all of it can.

        With `fork`, the prefix that the prompts share is computed once, whatever the prefix cache can hold.
        With `validate`, a reply that breaks its schema fails the job.
        """
        self.id = uuid.uuid4().hex
        work = list(work)
        group = Group(self.id, len(work)) if fork and len(work) > 1 else None
        self.requests = [
            each.request(f"{self.id}-{index}", params, group, index) for index, (each, params) in enumerate(work)
        ]
        for request in self.requests:
            engine.check(request)
        self.discarded_tokens = 0  # of replies that were sampled and not kept
        self._engine = engine
        self._log: list[tuple[int, Prefilled | Generated]] = []
        self._layouts = [prompt.layout for prompt, _ in work]
        schemas = {id(params.json_schema): params.json_schema for _, params in work if params.json_schema is not None}
        checks = {key: ReplyCheck(schema) for key, schema in schemas.items()}
        self._checks = [
            (each.check or checks.get(id(params.json_schema))) if validate else None for each, params in work
        ]
        self._answers: dict[tuple[int, int], list[str]] = {}
        self._invalid: dict[int, str] = {}  # by request, how its reply broke its schema
        self._submitting = [prompt.submitting for prompt, _ in work]
        self._parsers: dict[tuple[int, int], ReplyParser] = {}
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
                for index, (request, submitting) in enumerate(zip(self.requests, self._submitting, strict=True)):
                    sink = partial(self._record, index, wake, each_event)
                    if submitting:
                        encoding.enter_context(submitting(self._engine, request, sink))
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
            return EngineError(self._failure.message)
        if any(self._checks):
            self._parse()
        if not self._invalid:
            return None
        return InvalidReplyError(next(iter(self._invalid.values())), [] if self._open_choices else self._gather())

    @property
    def events(self) -> Sequence[tuple[int, Prefilled | Generated]]:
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
            choice = index, event.choice
            if (layout := self._layouts[index]) and choice not in self._parsers:
                self._parsers[choice] = ReplyParser(layout)
            delta = as_delta(index, event, self._parsers.get(choice))
            try:
                self._parsed.append((index, self._checked(check, delta) if (check := self._checks[index]) else delta))
            except InvalidReplyError as error:
                self._invalid[index] = str(error)
        return self._parsed

    def _checked(self, check: ReplyCheck, delta: Delta) -> Delta:
        """Raises before a bad call, or the end of a bad answer, can be given out."""
        answer = self._answers.setdefault((delta.prompt_index, delta.choice_index), [])
        answer.append(delta.text)
        problem = check.of_calls(delta.tool_calls)
        if delta.finish_reason == "stop":
            problem = check.of_answer("".join(answer))
            if problem and delta.stop_reason is not None:
                return replace(delta, finish_reason="length")  # one of the request's own stops cut it short
        if problem:
            raise InvalidReplyError(problem)
        return delta

    def _record(self, index: int, wake: Callable[[], object], each_event: bool, event: Event) -> None:
        if self.ended:
            return
        if isinstance(event, Failed):
            self._failure = event
        else:
            self._log.append((index, event))
            if isinstance(event, Generated) and event.finish_reason:
                self._open_choices -= 1
        if each_event or self.ended:
            wake()


class TenantEngine:
    """Salts whatever is submitted, so that no kind of job can leave that out."""

    def __init__(self, engine: AnyEngine, salt: bytes) -> None:
        self._engine, self._salt = engine, salt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        self._engine.submit(replace(request, salt=self._salt), sink)
