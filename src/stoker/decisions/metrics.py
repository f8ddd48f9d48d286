"""How right, and how honest about it, a set of answers is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

BINS = 15
# A server that rounds reports probabilities of 0, and one of those would make the mean loss infinite.
LEAST_PROBABILITY = 1e-15
Floats = NDArray[np.float64]
TIER_WEIGHTS = {"easy": 0.1, "standard": 0.2, "judge": 0.3, "hard": 0.4}
_BINS = 10


@dataclass(frozen=True, slots=True)
class Prediction:
    """One answered question. `label` indexes the options, of which a noul's are no and then yes.

    `target` is a soft label, which the losses use where there is one.
    """

    type: str
    probabilities: Sequence[float] | Floats
    label: int
    target: Sequence[float] | None = None
    names: Sequence[str] = ()

    @property
    def choice(self) -> int:
        return int(np.argmax(self.probabilities))

    @property
    def correct(self) -> bool:
        return self.choice == self.label

    @property
    def top(self) -> float:
        return float(np.max(self.probabilities))

    @property
    def truth(self) -> Floats:
        if self.target is not None:
            return np.asarray(self.target, np.float64)
        return np.asarray(np.arange(len(self.probabilities)) == self.label, np.float64)


@dataclass(frozen=True, slots=True)
class Bin:
    """The forecasts from `low` to `high`: their number, their mean, and the share of them that came true."""

    low: float
    high: float
    count: int
    forecast: float
    observed: float


def summarize(predictions: Sequence[Prediction], bins: int = BINS) -> dict[str, Any]:
    right = sum(each.correct for each in predictions)
    return {
        "count": len(predictions),
        "accuracy": right / len(predictions),
        "accuracy_interval": list(wilson_interval(right, len(predictions))),
        "nll": nll(predictions),
        "brier": brier(predictions),
        "ece": ece(predictions, bins),
    }


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """At 95%."""
    z = NormalDist().inv_cdf(0.975)
    middle, half = right + z * z / 2, z * (right * (count - right) / count + z * z / 4) ** 0.5
    return max(0.0, (middle - half) / (count + z * z)), min(1.0, (middle + half) / (count + z * z))


def nll(predictions: Sequence[Prediction]) -> float:
    losses = [-each.truth @ np.log(np.maximum(each.probabilities, LEAST_PROBABILITY)) for each in predictions]
    return float(np.mean(losses))


def brier(predictions: Sequence[Prediction]) -> float:
    """Summed over the options, so from 0 to 2."""
    return float(np.mean([np.sum((np.asarray(each.probabilities) - each.truth) ** 2) for each in predictions]))


def ece(predictions: Sequence[Prediction], bins: int = BINS) -> float:
    """The expected calibration error of the top probability."""
    return calibration_error(top_reliability(predictions, bins))


def top_reliability(predictions: Sequence[Prediction], bins: int = BINS) -> list[Bin]:
    return reliability([each.top for each in predictions], [each.correct for each in predictions], bins)


def reliability(forecasts: ArrayLike, outcomes: ArrayLike, bins: int) -> list[Bin]:
    """The bins of equal width that hold anything. Each includes its lower edge, and the last also 1."""
    forecast, outcome = np.asarray(forecasts, np.float64), np.asarray(outcomes, np.float64)
    places = np.minimum((forecast * bins).astype(int), bins - 1)
    members = {int(place): places == place for place in np.unique(places)}
    return [
        Bin(i / bins, (i + 1) / bins, int(held.sum()), float(forecast[held].mean()), float(outcome[held].mean()))
        for i, held in members.items()
    ]


def calibration_error(bins: Sequence[Bin]) -> float:
    return sum(each.count * abs(each.forecast - each.observed) for each in bins) / sum(each.count for each in bins)


def auroc(scores: ArrayLike, positives: ArrayLike) -> float | None:
    """The chance that a positive outscores a negative, a tie counting half. None unless there are both."""
    score, positive = np.asarray(scores, np.float64), np.asarray(positives, bool)
    if positive.all() or not positive.any():
        return None
    negatives = np.sort(score[~positive])
    beaten = np.searchsorted(negatives, score[positive], "left") + np.searchsorted(negatives, score[positive], "right")
    return float(beaten.mean() / 2 / len(negatives))


def scores(predictions: Sequence[Prediction], tiers: Sequence[str | None]) -> dict[str, float | None]:
    """An item with no tier counts as hard. A score is None if no item bears on it."""
    grouped: dict[str, dict[str, list[Prediction]]] = defaultdict(lambda: defaultdict(list))
    for each, tier in zip(predictions, tiers, strict=True):
        if len(each.probabilities) > 1:  # with one option, chance is already perfect
            grouped[each.type][tier or "hard"].append(each)
    by_type = [_over_tiers(kind, by_tier) for kind, by_tier in grouped.items()]
    parts = [part for kind, by_tier in grouped.items() if (part := _calibration(kind, by_tier)) is not None]
    intelligence = min(100.0, fmean(by_type)) if by_type else None
    calibration = fmean(parts) if parts else None
    capability = None if intelligence is None or calibration is None else (intelligence + calibration) / 2
    return {"capability": capability, "intelligence": intelligence, "calibration": calibration}


def _over_tiers(kind: str, by_tier: dict[str, list[Prediction]]) -> float:
    competences = [_competence(kind, items) for items in by_tier.values()]
    return max(0.0, fmean(competences, [TIER_WEIGHTS[tier] for tier in by_tier]))


def _competence(kind: str, items: list[Prediction]) -> float:
    if kind == "score":
        return _score_competence(items)
    chance = fmean(1 / len(each.probabilities) for each in items)
    return 100 * (fmean(_picked(each) == each.label for each in items) - chance) / (1 - chance)


def _score_competence(items: list[Prediction]) -> float:
    errors, middles, randoms = [], [], []
    for each in items:
        levels = np.linspace(0, 1, len(each.probabilities))
        gold = each.label / (len(levels) - 1)
        errors.append(abs(levels @ np.asarray(each.probabilities) - gold))
        middles.append(abs(0.5 - gold))
        randoms.append(np.abs(levels - gold).mean())
    return 100 * (1 - fmean(errors) / (fmean(middles) or fmean(randoms)))


def _calibration(kind: str, by_tier: dict[str, list[Prediction]]) -> float | None:
    if kind == "choice":
        return _top_honesty(by_tier["hard"]) if "hard" in by_tier else None
    items = [each for tier in by_tier.values() for each in tier]
    if kind == "noul":
        return _honesty([each.probabilities[1] for each in items], [each.label == 1 for each in items])
    return (_top_honesty(items) + 100 * (1 - fmean(map(_ranked_probability_score, items)))) / 2


def _top_honesty(items: list[Prediction]) -> float:
    return _honesty([each.top for each in items], [_picked(each) == each.label for each in items])


def _honesty(forecasts: list[float], outcomes: list[bool]) -> float:
    return max(0.0, 100 * (1 - 2 * calibration_error(reliability(forecasts, outcomes, _BINS))))


def _ranked_probability_score(item: Prediction) -> float:
    count = len(item.probabilities)
    return float(np.sum((np.cumsum(item.probabilities) - (np.arange(count) >= item.label)) ** 2) / (count - 1))


def _picked(item: Prediction) -> int:
    """The benchmark breaks ties in its own way: for yes, or for the name that sorts first."""
    if item.type == "noul":
        return int(item.probabilities[1] >= 0.5)
    if item.type == "choice" and item.names:
        return min(range(len(item.names)), key=lambda i: (-item.probabilities[i], item.names[i]))
    return item.choice
