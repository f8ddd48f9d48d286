"""What thinking adds, and how much of that is had by thinking only about the least confident answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.decisions.metrics import Floats, Prediction, auroc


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
