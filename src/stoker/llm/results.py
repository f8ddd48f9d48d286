"""What a request produced, once it is whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.request import Delta, FinishReason, Logprob, Prefilled, Request, ToolCall


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One sample. `stop_reason` is the stop string or token id that ended it, if any did.

    In a chat, `text` is the answer alone. `token_ids` and `logprobs` cover the reasoning and the calls too.
    `score` is what `best_of` ranked it by, and `score_truncated` says that the reward model read only the end.
    """

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning_tokens: int = 0
    score: float | None = None
    score_truncated: bool = False

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, to add to the conversation."""
        calls = [call_data(call) for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: each for key, each in optional.items() if each}


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The `n` samples of one prompt. `prompt_logprobs` starts with None: nothing predicts the first token.

    With `best_of`, `choices` are the best, and `discarded` are the others. Both start with the highest score.
    """

    choices: list[Choice]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob | None] | None
    cached_tokens: int
    discarded: list[Choice] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


def call_data(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def as_completion(request: Request, events: Sequence[Prefilled | Delta]) -> Completion:
    """Gather all the events of a request that finished."""
    prefilled = events[0]
    assert isinstance(prefilled, Prefilled)
    steps: list[list[Delta]] = [[] for _ in range(request.params.n)]
    for event in events:
        if isinstance(event, Delta):
            steps[event.choice_index].append(event)
    return Completion(
        choices=[_as_choice(each, with_logprobs=request.params.logprobs is not None) for each in steps],
        prompt_token_ids=list(request.prompt),
        prompt_logprobs=None if prefilled.logprobs is None else [None, *prefilled.logprobs],
        cached_tokens=prefilled.cached_tokens,
    )


def _as_choice(steps: Sequence[Delta], with_logprobs: bool) -> Choice:
    last = steps[-1]
    assert last.finish_reason is not None
    return Choice(
        text="".join(step.text for step in steps),
        token_ids=[step.token_id for step in steps if step.token_id is not None],
        logprobs=[step.logprob for step in steps if step.logprob] if with_logprobs else None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        reasoning="".join(step.reasoning for step in steps),
        tool_calls=tuple(call for step in steps for call in step.tool_calls),
        reasoning_tokens=last.reasoning_tokens,
    )
