"""The scores of the OpenDecisions benchmark, each from 0 to 100."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from stoker.decisions.metrics import Prediction, calibration_error, reliability

TIER_WEIGHTS = {"easy": 0.1, "standard": 0.2, "judge": 0.3, "hard": 0.4}
_BINS = 10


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
