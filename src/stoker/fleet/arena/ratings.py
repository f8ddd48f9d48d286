"""Bradley-Terry ratings: a logistic regression over all battles, by Newton's method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

POINTS = 400 / math.log(10)  # for one unit of log odds
Z_95 = 1.959963984540054
# A normal prior on each strength, in log odds. It keeps an unbeaten model finite, and weighs a quarter of one battle.
PRIOR_DEVIATION = 4.0
_MOST_STEPS = 100


class Outcomes(NamedTuple):
    """Decided battles. `a` and `b` index `names`; `score` is 1 if `a` won, and 0.5 for a tie."""

    names: list[str]
    a: Indices
    b: Indices
    score: Floats
    length_gap: Floats  # (a - b) / (a + b)

    @classmethod
    def of(cls, rows: Sequence[Sequence[object]]) -> Self:
        """Each row has both submissions, the first one's score, and the lengths of both replies."""
        a, b, score, length_a, length_b = ([row[column] for row in rows] for column in range(5))
        names = sorted(map(str, {*a, *b}))
        places: dict[object, int] = {name: place for place, name in enumerate(names)}
        first, second = (np.array([places[name] for name in side], np.intp) for side in (a, b))
        lengths = np.array([length_a, length_b], np.float64)
        gap = (lengths[0] - lengths[1]) / np.maximum(lengths.sum(axis=0), 1)
        return cls(names, first, second, np.array(score, np.float64), gap)

    def totals(self, for_a: Floats, for_b: Floats) -> Floats:
        """Each model's sum over its battles."""
        size = len(self.names)
        return np.add(np.bincount(self.a, for_a, size), np.bincount(self.b, for_b, size), dtype=np.float64)

    def groups(self) -> Indices:
        """Numbers the sets of models that battles connect, from 0 for the largest."""
        labels = np.arange(len(self.names))
        a, b = np.divmod(np.unique(self.a * len(labels) + self.b), max(len(labels), 1))
        while (labels[a] != labels[b]).any():
            np.minimum.at(labels, a, labels[b])
            np.minimum.at(labels, b, labels[a])
        _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        return np.argsort(np.argsort(-sizes, kind="stable"))[group]


@dataclass(frozen=True)
class Ratings:
    """In log odds. Only differences inside one of the `groups` mean anything."""

    names: list[str]
    strengths: Floats
    covariance: Floats
    groups: Indices
    battles: Floats

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def gap_variances(self) -> Floats:
        """Of the difference between each two strengths."""
        own = np.diag(self.covariance)
        return np.maximum(own[:, None] + own[None, :] - 2 * self.covariance, 0)

    def behind(self, z: float) -> NDArray[np.bool_]:
        """Whether the row's model trails the column's by more than `z` standard errors."""
        gaps = self.strengths[None, :] - self.strengths[:, None]
        return np.logical_and(gaps > z * np.sqrt(self.gap_variances), self._related())

    def rank_ranges(self) -> tuple[Indices, Indices]:
        """The best and the worst rank in its group that each model's 95% comparisons allow."""
        behind = self.behind(Z_95)
        return 1 + behind.sum(axis=1), self._related().sum(axis=1) - behind.sum(axis=0)

    def on_scale(self, anchor: str | None, anchor_rating: float) -> tuple[Floats, Floats]:
        """Ratings in points, and the half-widths of their 95% intervals.

        They are measured from the anchor in its group, and from the mean in any other. That mean is weighted by
        battles, so that a newcomer's first few do not move every rating and widen every interval.
        """
        related = self._related()
        origin = related * self.battles / (related @ self.battles)[:, None]
        if anchor is not None and (place := self.places.get(anchor)) is not None:
            origin[related[place]] = np.arange(len(self.names)) == place
        contrast = np.eye(len(self.names)) - origin
        variances = np.maximum(((contrast @ self.covariance) * contrast).sum(axis=1), 0)
        return anchor_rating + POINTS * (contrast @ self.strengths), Z_95 * POINTS * np.sqrt(variances)

    def _related(self) -> NDArray[np.bool_]:
        return np.equal(self.groups[:, None], self.groups[None, :])


def rate(outcomes: Outcomes, *, control_length: bool = False, prior_deviation: float = PRIOR_DEVIATION) -> Ratings:
    """With `control_length`, the strengths are those at equal lengths of reply.

    The covariance is the inverse of the information. A sandwich estimate is as good with many battles, but it has no
    width for a model whose few battles were all wins or all ties.
    """
    size, gap = len(outcomes.names), outcomes.length_gap
    feature = gap / np.sqrt(np.mean(gap**2)) if control_length and gap.any() else np.zeros_like(gap)
    regression = _Regression(outcomes, feature, prior_deviation**-2)
    weights = np.zeros(size + 1)
    for _ in range(_MOST_STEPS):
        gradient, information = regression.derivatives(weights)
        step = np.linalg.solve(information, gradient)
        if gradient @ step < 1e-12:
            break
        # Only a long step can overshoot, and near the end the loss changes by less than its rounding.
        while np.abs(step).max() > 0.1 and regression.loss(weights + step) > regression.loss(weights):
            step /= 2
        weights += step
    else:
        raise ArithmeticError("the ratings did not converge")
    covariance = np.linalg.inv(information).astype(np.float64)
    battles = outcomes.totals(np.ones_like(gap), np.ones_like(gap))
    return Ratings(outcomes.names, weights[:size], covariance[:size, :size], outcomes.groups(), battles)


@dataclass(frozen=True)
class _Regression:
    """Its weights are the strengths, then that of `feature`. A battle touches three, so no design matrix is built."""

    outcomes: Outcomes
    feature: Floats
    precision: float

    def loss(self, weights: Floats) -> float:
        logits = self._logits(weights)
        misfit = np.logaddexp(0, logits) - self.outcomes.score * logits
        return float(misfit.sum() + self.precision * (weights @ weights) / 2)

    def derivatives(self, weights: Floats) -> tuple[Floats, Floats]:
        """The gradient of the log posterior, and its negated Hessian."""
        outcomes, feature, size = self.outcomes, self.feature, len(self.outcomes.names)
        chance = win_chance(self._logits(weights))
        surprise, variance = outcomes.score - chance, chance * (1 - chance)
        gradient = np.append(outcomes.totals(surprise, -surprise), surprise @ feature)
        pairs = np.bincount(outcomes.a * size + outcomes.b, variance, size * size).reshape(size, size)
        information = np.empty((size + 1, size + 1))
        information[:size, :size] = np.diag(outcomes.totals(variance, variance)) - pairs - pairs.T
        information[size, :size] = information[:size, size] = outcomes.totals(variance * feature, -variance * feature)
        information[size, size] = variance @ feature**2
        return gradient - self.precision * weights, information + self.precision * np.eye(size + 1)

    def _logits(self, weights: Floats) -> Floats:
        logits: Floats = weights[self.outcomes.a] - weights[self.outcomes.b] + weights[-1] * self.feature
        return logits


def win_chance(log_odds: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
