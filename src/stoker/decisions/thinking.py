"""Chains of reasoning, and their vote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stoker.checkpoint.decision_settings import DecisionSettings
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.answers import Floats, log_softmax
from stoker.decisions.questions import Question
from stoker.engine.request import LOOP, SamplingParams
from stoker.llm.results import Choice

Ending = Literal["end", "loop", "budget"]

_TEMPERATURE, _TOP_P = 0.7, 0.95


@dataclass(frozen=True)
class Chain:
    """`tokens` lack whatever ended it, which `cost` counts. `logprobs` are the options', as read after it."""

    tokens: list[int]
    text: str
    end: Ending
    cost: int
    logprobs: Floats


def chain_params(settings: DecisionSettings, chain_end: str, room: int) -> SamplingParams:
    """One chain is greedy. The seed is the same for every question, so that none depends on its place."""
    return SamplingParams(
        max_tokens=min(settings.thinking_budget, room),
        n=settings.thinking_votes,
        temperature=_TEMPERATURE if settings.thinking_votes > 1 else 0.0,
        top_p=_TOP_P,
        seed=settings.seed,
        stop=[chain_end],
        skip_special_tokens=False,
        stop_on_loop=True,
    )


def reasoning_tokens(tokenizer: Tokenizer, sample: Choice) -> list[int]:
    """Without the end marker or the end of turn, and without the space before those, which the closing brings."""
    tokens, cut = list(sample.token_ids), b""
    if sample.finish_reason == "stop" and isinstance(sample.stop_reason, str) and sample.stop_reason != LOOP:
        while tokens and sample.stop_reason.encode() not in cut:
            cut = tokenizer.token_bytes(tokens.pop()) + cut
    while tokens and (tokens[-1] in tokenizer.stop_ids or tokenizer.token_bytes(tokens[-1]).isspace()):
        tokens.pop()
    return tokens


def ending(sample: Choice) -> Ending:
    return "loop" if sample.stop_reason == LOOP else "budget" if sample.finish_reason == "length" else "end"


def vote(chains: Sequence[Chain]) -> Floats:
    """The logarithm of the chains' mean probabilities, so that one sure chain cannot veto the rest."""
    return log_softmax(np.logaddexp.reduce([each.logprobs for each in chains], axis=0))


def account(question: Question, chains: Sequence[Chain], direct: dict[str, Any]) -> dict[str, Any]:
    """An answer's `thinking`."""
    votes = np.bincount([each.logprobs.argmax() for each in chains], minlength=len(question.keys))
    return {
        "direct": direct,
        "tokens": sum(each.cost for each in chains),
        "votes": dict(zip(question.keys, votes.tolist(), strict=True)),
        "chains": [{"text": each.text, "tokens": each.cost, "end": each.end} for each in chains],
    }
