"""Which of a question's chains are worth learning from, and what their votes say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.decisions.labelled import Gold
from stoker.decisions.thinking import Chain
from stoker.tune.settings import ChainSettings

REASONS = {
    "loop": "were stopped in a loop",
    "budget": "did not end within the budget",
    "repetition": "repeat themselves",
    "empty": "answer without reasoning",
    "wrong": "end in a wrong answer",
    "duplicate": "are the same as another",
    "surplus": "are longer than those kept",
}
_RUN, _MOST_REPEATED = 8, 0.3  # tokens, and the share of such runs that may have come before


@dataclass(frozen=True)
class Sifted:
    """`target` is None where the votes leave the label's as it was."""

    kept: list[str]
    dropped: Counter[str]
    target: list[float] | None


def sift(chains: Sequence[Chain], gold: Gold, settings: ChainSettings) -> Sifted:
    """Every sound chain votes, right or wrong: a question on which they differ is one to be less sure about."""
    kept: list[str] = []
    dropped: Counter[str] = Counter()
    votes = np.zeros(len(gold.target))
    for chain in sorted(chains, key=lambda each: len(each.tokens)):
        if not (reason := _flaw(chain)):
            votes[choice := chain.logprobs.argmax()] += 1
            if choice != gold.label:
                reason = "wrong"
            elif chain.text in kept:
                reason = "duplicate"
            elif len(kept) == settings.keep:
                reason = "surplus"
        if reason:
            dropped[reason] += 1
        else:
            kept.append(chain.text)
    own = np.array(gold.target)
    mixed = own + settings.vote_weight * (votes / votes.sum() - own) if votes.any() else own
    return Sifted(kept, dropped, None if np.allclose(mixed, own) else mixed.round(6).tolist())


def _flaw(chain: Chain) -> str | None:
    if chain.end != "end":
        return chain.end
    runs = [tuple(chain.tokens[start : start + _RUN]) for start in range(len(chain.tokens) - _RUN + 1)]
    if len(runs) - len(set(runs)) > _MOST_REPEATED * len(runs):
        return "repetition"
    return None if chain.text else "empty"
