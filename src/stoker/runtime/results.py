"""What a request produced, whole or piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.engine.request import Event, Generated, Logprob, Prefilled, Request


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One sample. `stop_reason` is the stop string or token id that ended it, if any did."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The `n` samples of one prompt. `prompt_logprobs` starts with None: nothing predicts the first token."""

    choices: list[Choice]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob | None] | None
    cached_tokens: int

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


@dataclass(frozen=True, kw_only=True)
class Delta:
    """One step of one choice in a stream. `text` is empty while a character or a stop string is incomplete."""

    prompt_index: int
    choice_index: int
    text: str
    token_id: int | None
    logprob: Logprob | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None


def as_delta(prompt_index: int, step: Generated) -> Delta:
    return Delta(
        prompt_index=prompt_index,
        choice_index=step.choice,
        text=step.text,
        token_id=step.token_id,
        logprob=step.logprob,
        finish_reason=step.finish_reason,
        stop_reason=step.stop_reason,
    )


def as_completion(request: Request, events: Sequence[Event]) -> Completion:
    """Gather all the events of a request that finished."""
    prefilled = events[0]
    assert isinstance(prefilled, Prefilled)
    steps: list[list[Generated]] = [[] for _ in range(request.params.n)]
    for event in events:
        if isinstance(event, Generated):
            steps[event.choice].append(event)
    return Completion(
        choices=[_as_choice(each, with_logprobs=request.params.logprobs is not None) for each in steps],
        prompt_token_ids=list(request.prompt),
        prompt_logprobs=None if prefilled.logprobs is None else [None, *prefilled.logprobs],
        cached_tokens=prefilled.cached_tokens,
    )


def _as_choice(steps: Sequence[Generated], with_logprobs: bool) -> Choice:
    last = steps[-1]
    assert last.finish_reason is not None
    return Choice(
        text="".join(step.text for step in steps),
        token_ids=[step.token_id for step in steps if step.token_id is not None],
        logprobs=[step.logprob for step in steps if step.logprob] if with_logprobs else None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
