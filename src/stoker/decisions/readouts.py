"""What to ask the engine for a question, and how what comes back becomes a log-probability for each option."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.pointer_head import PointerHead
from stoker.decisions.answers import Floats, log_softmax
from stoker.decisions.label_prompt import LabelPrompt
from stoker.decisions.option_labels import Label
from stoker.decisions.pointer_prompt import PointerPrompt
from stoker.decisions.questions import Question
from stoker.engine.request import Prefilled, Probe


@dataclass(frozen=True)
class Reading:
    """`logprobs` takes the result of each of `probes`, whose prompts have `shared` as a `LabelPrompt` does."""

    probes: list[tuple[list[int], Probe]]
    shared: int
    logprobs: Callable[[Sequence[Prefilled]], Floats]


def read_labels(prompt: LabelPrompt) -> Reading:
    """Labels of several tokens form a tree. Each fork takes a probe, and a label's probability is their product."""
    tree: dict[Label, dict[int, None]] = {}
    for label in prompt.labels:
        for depth, token in enumerate(label):
            tree.setdefault(label[:depth], {})[token] = None
    forks = {path: list(tokens) for path, tokens in tree.items() if len(tokens) > 1 or not path}

    def logprobs(results: Sequence[Prefilled]) -> Floats:
        steps: dict[Label, float] = {}
        for (path, tokens), result in zip(forks.items(), results, strict=True):
            assert result.logits is not None
            steps.update(zip(((*path, token) for token in tokens), log_softmax(result.logits), strict=True))
        return np.array([sum(steps.get(each[: n + 1], 0.0) for n in range(len(each))) for each in prompt.labels])

    probes = [([*prompt.tokens, *path], Probe(token_ids=tokens)) for path, tokens in forks.items()]
    return Reading(probes, prompt.shared, logprobs)


def read_pointer(head: PointerHead, prompt: PointerPrompt) -> Reading:
    def logprobs(results: Sequence[Prefilled]) -> Floats:
        assert results[0].hidden is not None
        return log_softmax(head.logits(results[0].hidden))

    return Reading([(prompt.tokens, Probe(positions=prompt.positions))], prompt.shared, logprobs)


def option_orders(question: Question, most: int) -> list[list[int]]:
    """Evenly spaced rotations of a choice: with as many as it has options, each option takes each place once."""
    size = len(question.keys)
    count = min(most, size) if question.type == "choice" else 1
    return [[(place + turn * size // count) % size for place in range(size)] for turn in range(count)]


def mean_over_orders(orders: Iterable[list[int]], logprobs: Iterable[Floats]) -> Floats:
    """In log space, where a liking for certain places is a term that cancels."""
    return log_softmax(np.mean([each[np.argsort(order)] for order, each in zip(orders, logprobs, strict=True)], 0))
