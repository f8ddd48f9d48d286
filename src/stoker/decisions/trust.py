"""The confidence above which answers meet an accuracy target, with a finite-sample bound.

Thresholds are tried by exact binomial tests in fixed sequences, as in Learn then Test (Angelopoulos et al., 2021).
"""

import math

import numpy as np
from numpy.typing import ArrayLike

CERTAINTY = 0.95
# A sequence ends at its first failure, which a few wrong labels among the surest answers can cause. So several start.
_STARTS = (1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)
_STEPS = 200


def fit_trust(confidences: ArrayLike, correct: ArrayLike, accuracy: float) -> float | None:
    """None if no threshold can be shown to give `accuracy`.

    Of all samples of independent answers, at most 1 - CERTAINTY give a threshold above which accuracy is really lower.
    """
    order = np.argsort(-np.asarray(confidences, np.float64))
    sure, size = np.append(np.asarray(confidences, np.float64)[order], 0.0), len(order)
    wrong = np.cumsum([0, *~np.asarray(correct, bool)[order]])
    starts = [math.ceil(share * size) for share in _STARTS]
    # Which starts have too few answers to pass does not depend on the answers.
    starts = [each for each in starts if accuracy**each <= (1 - CERTAINTY) / len(_STARTS)] or [size]
    lowest = None
    for start in starts:
        for count in (*range(start, size, max(1, size // _STEPS)), size):
            above = int(np.searchsorted(-sure, -sure[count]))  # fewer than `count`, if some tie with the threshold
            if _at_most(int(wrong[above]), above, 1 - accuracy) > (1 - CERTAINTY) / len(starts):
                break
            lowest = min(float(sure[count]), 1.0 if lowest is None else lowest)
    return lowest


def fewest_answers(accuracy: float) -> int:
    """That could show `accuracy`, if all were right."""
    return math.ceil(math.log(1 - CERTAINTY) / math.log(accuracy))


def _at_most(wrong: int, count: int, rate: float) -> float:
    """The binomial distribution function."""
    k = np.arange(wrong)
    steps = np.log((count - k) / (k + 1) * rate / (1 - rate))
    return float(np.exp(np.logaddexp.reduce(count * math.log1p(-rate) + np.cumsum([0, *steps]))))
