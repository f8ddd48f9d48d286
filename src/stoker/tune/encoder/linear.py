"""Multinomial logistic regression on frozen vectors."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from stoker.checkpoint.weight import Floats

# Weights of the L2 penalty, beside the summed loss on vectors of unit mean square.
PENALTIES = (10.0, 1.0, 0.3, 0.1, 0.03)
USUAL_PENALTY = 0.1
# Directions in which one label's texts vary are damped, though only halfway at this many times the mean variance.
# On held-out fifths of Banking77's training set, that gave 0.926 where plain vectors gave 0.922.
_SHRINKAGE = 3.0
_MOST_STEPS, _REMEMBERED, _FLAT = 100, 10, 1e-5


def fit_path(vectors: Floats, targets: Floats) -> Iterator[tuple[float, Floats]]:
    """For each penalty in turn, the weights: a row for each option, whose last value is its bias."""
    centre = vectors.mean(0)
    whitening = _whitening(vectors - centre, targets)
    features = np.column_stack([(vectors - centre) @ whitening, np.ones(len(vectors), np.float32)])
    weight = np.zeros((targets.shape[1], features.shape[1]), np.float32)
    for penalty in PENALTIES:
        weight = regress(features, targets, penalty, weight)
        plain = weight[:, :-1] @ whitening.T
        yield penalty, np.column_stack([plain, weight[:, -1] - plain @ centre])


def regress(features: Floats, targets: Floats, penalty: float, start: Floats) -> Floats:
    def loss(weight: Floats) -> tuple[float, Floats]:
        logits = features @ weight.T
        logits -= logits.max(1, keepdims=True)
        total = (p := np.exp(logits)).sum(1, keepdims=True)
        value = np.log(total).sum(dtype=np.float64) - (logits * targets).sum(dtype=np.float64)
        gradient = (p / total - targets).T @ features + penalty * weight
        return float(value + penalty / 2 * np.square(weight).sum(dtype=np.float64)) / len(p), gradient / len(p)

    return _minimise(loss, start)


def _whitening(centred: Floats, targets: Floats) -> Floats:
    means = targets.T @ centred / np.maximum(targets.sum(0), 1e-9)[:, None]
    residuals = centred - targets @ means
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    whitening = axes / np.sqrt(variances.clip(0) + _SHRINKAGE * variances.mean() + 1e-9)
    size = np.sqrt(np.square(centred @ whitening).sum(1).mean())
    return np.asarray(whitening / max(size, 0.01), np.float32)  # all the vectors may be the same


def _minimise(loss: Callable[[Floats], tuple[float, Floats]], point: Floats) -> Floats:
    """L-BFGS. SciPy has it, but would add over 100 MB to the base install."""
    value, gradient = loss(point)
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_REMEMBERED)
    for _ in range(_MOST_STEPS):
        if np.abs(gradient).max() < _FLAT:
            break
        direction, shares = -gradient, []
        for moved, change, curvature in reversed(history):
            shares.append(np.vdot(moved, direction) / curvature)
            direction = direction - shares[-1] * change
        if history:
            direction = direction * (history[-1][2] / np.vdot(history[-1][1], history[-1][1]))
        for (moved, change, curvature), share in zip(history, reversed(shares), strict=True):
            direction = direction + (share - np.vdot(change, direction) / curvature) * moved
        for step in (direction / 2**halvings for halvings in range(12)):
            lower, next_gradient = loss(point + step)
            if lower < value + 1e-4 * float(np.vdot(gradient, step)):
                break
        else:
            break  # float32 can tell no lower
        if (curvature := float(np.vdot(step, next_gradient - gradient))) > 0:
            history.append((step, next_gradient - gradient, curvature))
        point, value, gradient = point + step, lower, next_gradient
    return point
