"""What the engine must read for one question, and how its options' log-probabilities follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.pointer_head import PointerHead
from stoker.decisions.answers import Floats, log_softmax
from stoker.decisions.label_prompt import Label, LabelPrompt
from stoker.decisions.pointer_prompt import PointerPrompt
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
