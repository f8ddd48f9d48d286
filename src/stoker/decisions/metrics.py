"""How right, and how honest about it, a set of answers is."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

BINS = 15
# A server that rounds reports probabilities of 0, and one of those would make the mean loss infinite.
LEAST_PROBABILITY = 1e-15

Floats = NDArray[np.float64]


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
