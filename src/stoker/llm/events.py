"""One conversation's reply as events, which are the same whether they are read as they come or at the end."""

from collections.abc import Iterator
from dataclasses import dataclass

from stoker.engine.request import Logprob, Prefilled
from stoker.llm.job import Job
from stoker.llm.results import Delta, FinishReason


@dataclass(frozen=True, slots=True)
class Usage:
    """`prompt_tokens` includes `cached_tokens`, and `completion_tokens` includes `reasoning_tokens`."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Started:
    """The first event: the prompt has been read."""

    usage: Usage


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    """`logprobs`, if asked for, are those of the answer's tokens since the last event."""

    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class CallStart:
    """`index` counts the reply's calls from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """Text of the JSON object that holds the last started call's arguments."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class End:
    """The last event. `stop_reason` is the stop string or token id that ended the reply, or "repetition_loop"."""

    reason: FinishReason
    stop_reason: str | int | None
    usage: Usage


ChatEvent = Started | Thought | Text | CallStart | CallArguments | End


class ChatJob(Job):
    """A job of one request. Its events are those of the first choice; `take` has those of all."""

    _cached = _tokens = _calls = _reasoned = 0
    _logprobs: tuple[Logprob, ...] = ()

    def news(self) -> list[ChatEvent]:
        """The events since the last call. A job that fails gives no `End`, and `raise_if_failed` says why."""
        return [event for _, step in self.take() for event in self._events(step)]

    def _events(self, step: Prefilled | Delta) -> Iterator[ChatEvent]:
        prompt_tokens = len(self.requests[0].prompt)
        if isinstance(step, Prefilled):
            self._cached = step.cached_tokens
            yield Started(Usage(prompt_tokens, self._cached))
        elif step.choice_index == 0:
            self._tokens += step.token_id is not None
            if step.logprob and step.reasoning_tokens == self._reasoned:
                self._logprobs += (step.logprob,)
            self._reasoned = step.reasoning_tokens
            if step.reasoning:
                yield Thought(step.reasoning)
            if step.text:
                yield Text(step.text, self._logprobs)
            if step.text or step.tool_calls:
                self._logprobs = ()
            for call in step.tool_calls:
                yield CallStart(self._calls, call.id, call.name)
                yield CallArguments(self._calls, call.arguments)
                self._calls += 1
            if step.finish_reason:
                usage = Usage(prompt_tokens, self._cached, self._tokens + self.discarded_tokens, step.reasoning_tokens)
                yield End(step.finish_reason, step.stop_reason, usage)
