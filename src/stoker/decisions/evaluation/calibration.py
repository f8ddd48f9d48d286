"""Fitting a model's decision settings to held-out examples."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from stoker.checkpoint.decision_settings import AccuracyTarget, DecisionSettings
from stoker.decisions.evaluation.decider import Asking
from stoker.decisions.evaluation.local import LocalDecider
from stoker.decisions.evaluation.trial import Outcome, Reading, Trial, run_trial
from stoker.decisions.fitting import TEMPERATURE_RANGE, escalation_curve, fit_temperatures, fit_threshold
from stoker.decisions.labelled import Example
from stoker.decisions.trust import fewest_answers, fit_trust
from stoker.errors import ConfigError
from stoker.system.progress import Progress, no_progress

logger = logging.getLogger("stoker")

_FEW = 100


@dataclass(frozen=True)
class Calibration:
    """`trial` is as those examples would be answered under `settings`."""

    settings: DecisionSettings
    trial: Trial


def calibrate(
    asking: Asking,
    path: Path,
    examples: Sequence[Example],
    most_escalated: float = 1.0,
    progress: Progress = no_progress,
    accuracy: float | None = None,
) -> Calibration:
    """Keeps the settings in force, with `asking.overrides`. Unless they say never to think, it thinks about all.

    Without an `accuracy` to aim at, any target that the settings have is fitted anew.
    """
    if asking.is_remote:
        raise ConfigError("calibration needs the model itself, not a server's URL")
    with closing(LocalDecider(asking.config, asking.name)) as decider:
        settings = msgspec.structs.replace(decider.settings, **asking.overrides)
        overrides = {**asking.overrides, "thinking": "never" if settings.thinking == "never" else "always"}
        trial = run_trial(replace(asking, overrides=overrides), decider, path, examples, progress)
    if len(trial.outcomes) < _FEW:
        logger.warning("%d questions are few to calibrate on; %d or more are better", len(trial.outcomes), _FEW)
    fitted = fit(settings, trial, most_escalated)
    accuracy = accuracy or (settings.target.accuracy if settings.target else None)
    return with_target(fitted, accuracy) if accuracy else fitted


def fit(settings: DecisionSettings, trial: Trial, most_escalated: float = 1.0) -> Calibration:
    direct = _temperatures([each.direct for each in trial.outcomes])
    thought = _temperatures([each.thought for each in trial.outcomes if each.thought])
    outcomes = [
        replace(
            each,
            direct=each.direct.at(direct[each.question.type]),
            thought=each.thought.at(thought[each.question.type]) if each.thought else None,
        )
        for each in trial.outcomes
    ]
    threshold = settings.thinking_threshold
    if thought:
        threshold = fit_threshold(escalation_curve([each.pair for each in outcomes]), most_escalated)
    if settings.thinking == "auto":
        outcomes = [_under(threshold, each) for each in outcomes]
    fitted = msgspec.structs.replace(
        settings,
        temperatures=settings.temperatures | direct,
        thinking_temperatures=settings.thinking_temperatures | thought,
        thinking_threshold=threshold,
    )
    return Calibration(fitted, replace(trial, outcomes=outcomes))


def with_target(fitted: Calibration, accuracy: float) -> Calibration:
    by_id: dict[str, list[Outcome]] = defaultdict(list)
    for each in fitted.trial.outcomes:
        by_id[each.id].append(each)
    found = {
        id: fit_trust([each.confidence for each in own], [each.final.prediction.correct for each in own], accuracy)
        for id, own in by_id.items()
    }
    target = AccuracyTarget(accuracy, {id: each for id, each in found.items() if each is not None})
    if missed := [id for id in by_id if id not in target.thresholds]:
        wrong = {id: sum(not each.final.prediction.correct for each in by_id[id]) for id in missed}
        counted = (f"{id} ({len(by_id[id])} lines, {wrong[id]} wrong)" for id in missed)
        logger.warning(
            "no confidence is shown to give an accuracy of %g for %.200s, so every such answer will be marked for "
            "review. Lower the target, or give more lines: a question needs %d if none is wrong, and more for each "
            "that is",
            *(accuracy, ", ".join(counted), fewest_answers(accuracy)),
        )
    outcomes = [replace(each, review=target.needs_review(each.id, each.confidence)) for each in fitted.trial.outcomes]
    return Calibration(
        msgspec.structs.replace(fitted.settings, target=target), replace(fitted.trial, outcomes=outcomes)
    )


def _temperatures(readings: Sequence[Reading]) -> dict[Any, float]:
    fitted = fit_temperatures([each.uncalibrated for each in readings])
    for kind, temperature in fitted.items():
        if temperature >= TEMPERATURE_RANGE[1]:
            logger.warning("the answers to %s questions are no better than chance, and are made nearly uniform", kind)
    return fitted


def _under(threshold: float, outcome: Outcome) -> Outcome:
    return outcome if outcome.pair.confidence < threshold else replace(outcome, thought=None, thinking_tokens=0)
