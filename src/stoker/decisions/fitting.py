"""Temperatures, and the threshold for thinking, fitted to held-out answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.decisions.metrics import Floats, Prediction, auroc

TEMPERATURE_RANGE = (0.05, 50.0)
FEWEST_FOR_A_TYPE = 30


@dataclass(frozen=True, slots=True)
class Pair:
    """A question answered directly, with this confidence, and again after thinking."""

    direct: Prediction
    confidence: float
    thought: Prediction


@dataclass(frozen=True, slots=True)
class Curve:
    """Thinking about each answer whose confidence is under `thresholds[i]` escalates `shares[i]` of them."""

    thresholds: Floats
    shares: Floats
    accuracies: Floats

    def accuracy_at(self, share: float) -> float:
        return float(np.interp(share, self.shares, self.accuracies))


def escalation_curve(pairs: Sequence[Pair]) -> Curve:
    """From none to all. Answers of equal confidence go together, since no threshold can part them."""
    levels, places, counts = np.unique([each.confidence for each in pairs], return_inverse=True, return_counts=True)
    gains = np.bincount(places, [each.thought.correct - each.direct.correct for each in pairs])
    right = sum(each.direct.correct for each in pairs) + np.cumsum([0, *gains])
    thresholds = np.array([0, *(levels[:-1] + levels[1:]) / 2, 1])
    return Curve(thresholds, np.cumsum([0, *counts]) / len(pairs), right / len(pairs))


def agreement(pairs: Sequence[Pair]) -> float:
    return sum(each.direct.choice == each.thought.choice for each in pairs) / len(pairs)


def disagreement_auroc(pairs: Sequence[Pair]) -> float | None:
    """How well low confidence foretells that thinking will change the answer."""
    changed = [each.direct.choice != each.thought.choice for each in pairs]
    return auroc([-each.confidence for each in pairs], changed)


def tempered(prediction: Prediction, temperature: float) -> Prediction:
    """As if its logits had been divided by `temperature`."""
    return replace(prediction, probabilities=_softmax(_logits(prediction) / temperature))


def fit_temperature(predictions: Sequence[Prediction]) -> float:
    """The temperature with the least cross-entropy.

    If every answer is right, that is 0. Then, as in Platt scaling, each runner-up is given a chance of 1 / (count + 2),
    and the temperature is at most 1, since nothing shows the answers to be too confident.
    """
    faultless = all(each.truth[each.choice] == 1 for each in predictions)
    doubt = 1 / (len(predictions) + 2)
    by_size: dict[int, list[tuple[Floats, Floats]]] = defaultdict(list)
    for each in predictions:
        truth, size = each.truth, len(each.probabilities)
        if faultless and size > 1:
            runner_up = np.argmax(np.where(truth == 1, -1, each.probabilities))
            truth = truth * (1 - doubt) + (np.arange(size) == runner_up) * doubt
        by_size[size].append((_logits(each), truth))
    groups = [np.stack(rows, axis=1) for rows in by_size.values()]

    def slope(temperature: float) -> float:
        """Of the loss against 1 / temperature, in which it is convex."""
        return sum(float(np.sum((_softmax(logits / temperature) - truth) * logits)) for logits, truth in groups)

    if abs(slope(1.0)) < 1e-12:  # also where every answer is uniform, and any temperature would do
        return 1.0
    low, high = TEMPERATURE_RANGE
    for _ in range(30):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if slope(middle) > 0 else (low, middle)
    return float(round(min(low, 1.0) if faultless else low, 4))


def fit_temperatures(predictions: Sequence[Prediction]) -> dict[str, float]:
    """One for each type of question present. A type with few answers takes the temperature of them all."""
    by_type: dict[str, list[Prediction]] = defaultdict(list)
    for each in predictions:
        by_type[each.type].append(each)
    return {
        kind: fit_temperature(own if len(own) >= FEWEST_FOR_A_TYPE else predictions) for kind, own in by_type.items()
    }


def fit_threshold(curve: Curve, most_escalated: float = 1.0, gain_kept: float = 0.9) -> float:
    """The lowest threshold that keeps `gain_kept` of the best gain in accuracy. It is 0 if thinking never helps."""
    gains = (curve.accuracies - curve.accuracies[0])[curve.shares <= most_escalated + 1e-9]
    return float(curve.thresholds[np.argmax(gains >= gain_kept * gains.max() - 1e-9)])


def _logits(prediction: Prediction) -> Floats:
    logits: Floats = np.log(np.maximum(np.asarray(prediction.probabilities, np.float64), 1e-300))
    return logits


def _softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= np.sum(weights, axis=-1, keepdims=True)
    return weights
