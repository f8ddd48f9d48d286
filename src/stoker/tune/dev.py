"""Scores the model on the dev data, and fits its temperatures."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker.decisions.fitting import fit_temperature, fit_temperatures, tempered
from stoker.decisions.metrics import Prediction, summarize
from stoker.tune.data import Dataset
from stoker.tune.learner import Learner, passes
from stoker.tune.team import Team
from stoker.tune.terms import OptionLoss

_LINES_AT_ONCE = 256


@dataclass(frozen=True)
class DevResult:
    """`metrics` and `answers` are after `temperatures`. A chat has only `nll`, for each token."""

    metrics: dict[str, float]
    temperatures: dict[Any, float] = field(default_factory=dict)
    answers: list[dict[str, Any]] = field(default_factory=list)
    common_temperature: float = 1.0  # kev has one for all types


@torch.no_grad()
def score_dev(learner: Learner, data: Dataset, team: Team, budget: int) -> DevResult:
    own = team.share(range(len(data)))
    losses, answered = [], []
    for start in range(0, len(own), _LINES_AT_ONCE):
        lines = [data.encode(index) for index in own[start : start + _LINES_AT_ONCE]]
        for each in (each for scored, _ in passes(learner, lines, budget) for each in scored):
            losses.append((each.loss.item(), each.count))
            if isinstance(term := each.term, OptionLoss) and each.logits is not None:
                probabilities = each.logits.cpu().double().softmax(-1).numpy()
                prediction = Prediction(term.type, probabilities, term.label, term.target)
                answered.append((each.line, term.question, prediction))
    total, count = map(sum, zip(*team.gather(losses), strict=True))
    answered = sorted(team.gather(answered), key=lambda each: each[:2])
    if not answered or not math.isfinite(total):
        return DevResult({"nll": total / count})
    predictions = [each for *_, each in answered]
    temperatures = fit_temperatures(predictions)
    calibrated = [tempered(each, temperatures[each.type]) for each in predictions]
    summary = summarize(calibrated)
    metrics = {name: summary[name] for name in ("accuracy", "nll", "ece")} | {"uncalibrated_nll": total / count}
    answers = [
        {"line": line, "question": question, "probabilities": list(map(float, each.probabilities))}
        for (line, question, _), each in zip(answered, calibrated, strict=True)
    ]
    return DevResult(metrics, temperatures, answers, fit_temperature(predictions))
