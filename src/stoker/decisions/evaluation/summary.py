"""A trial's figures, as the JSON that `stoker eval --json` prints and that reports are drawn from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from stoker.decisions import fitting, metrics
from stoker.decisions.evaluation.trial import Outcome, Trial
from stoker.decisions.metrics import BINS, Prediction
from stoker.decisions.questions import render
from stoker.system.textfile import Json

VERSION = 1

_MISTAKES, _CONFUSIONS = 20, 10
_MOST_QUESTIONS = 50
_SHOWN_CHARACTERS = 600


def summarize(trial: Trial, bins: int = BINS) -> Json:
    outcomes = trial.outcomes
    served = [each.final.prediction for each in outcomes]
    tiers = [each.example.golds[each.id].tier for each in outcomes]
    was_calibrated = any(each.final.temperature not in (None, 1) for each in outcomes)
    few_questions = len({each.id for each in outcomes}) <= _MOST_QUESTIONS
    mistakes = [each for each in outcomes if not each.final.prediction.correct]
    mistakes.sort(key=lambda each: -each.final.prediction.top)
    return {
        "version": VERSION,
        "model": trial.model,
        "data": trial.data,
        **_quality(served, bins),
        "bins": bins,
        **metrics.scores(served, tiers),
        "uncalibrated": _quality([each.final.uncalibrated for each in outcomes], bins) if was_calibrated else None,
        "by_type": _grouped(outcomes, lambda each: each.question.type, bins),
        "by_question": _grouped(outcomes, lambda each: each.id, bins) if few_questions else {},
        "thinking": _thinking(outcomes),
        "trusted": _trusted(outcomes),
        "decisions_per_second": len(outcomes) / trial.seconds,
        "latency_ms": {f"p{each}": 1000 * float(np.percentile(trial.latencies, each)) for each in (50, 90, 99)},
        "concurrency": trial.concurrency,
        "mistakes": [_mistake(each) for each in mistakes[:_MISTAKES]],
        "confusions": _confusions(mistakes),
    }


def _quality(predictions: Sequence[Prediction], bins: int) -> Json:
    reliability = [asdict(each) for each in metrics.top_reliability(predictions, bins)]
    return metrics.summarize(predictions, bins) | {"reliability": reliability}


def _grouped(outcomes: Sequence[Outcome], key: Callable[[Outcome], str], bins: int) -> Json:
    groups: dict[str, list[Prediction]] = defaultdict(list)
    for each in outcomes:
        groups[key(each)].append(each.final.prediction)
    return {name: metrics.summarize(group, bins) for name, group in groups.items()}


def _thinking(outcomes: Sequence[Outcome]) -> Json | None:
    """Agreement is among the questions that were thought about, and the curve ends at their share."""
    thought = [each.pair for each in outcomes if each.thought]
    if not thought:
        return None
    share, curve = len(thought) / len(outcomes), fitting.escalation_curve([each.pair for each in outcomes])
    shares = [step / 20 for step in range(20) if step / 20 < share] + [share]
    return {
        "escalated": share,
        "direct_accuracy": float(curve.accuracies[0]),
        "agreement": fitting.agreement(thought),
        "disagreement_auroc": fitting.disagreement_auroc(thought),
        "mean_tokens": sum(each.thinking_tokens for each in outcomes) / len(thought),
        "curve": [{"escalated": each, "accuracy": curve.accuracy_at(each)} for each in shares],
    }


def _trusted(outcomes: Sequence[Outcome]) -> Json | None:
    """Of the answers that are not marked for review."""
    if all(each.review is None for each in outcomes):
        return None
    right = [each.final.prediction.correct for each in outcomes if not each.review]
    return {"share": len(right) / len(outcomes), "accuracy": sum(right) / len(right) if right else None}


def _confusions(mistakes: Sequence[Outcome]) -> list[Json]:
    """The pairs of options that are most often taken for each other, either way round."""
    answers = ((each.id, each.question.keys, each.final.prediction) for each in mistakes)
    counts = Counter((id, *sorted((keys[each.label], keys[each.choice]))) for id, keys, each in answers)
    return [{"question": id, "options": pair, "count": count} for (id, *pair), count in counts.most_common(_CONFUSIONS)]


def _mistake(outcome: Outcome) -> Json:
    prediction, question = outcome.final.prediction, outcome.question
    return {
        "line": outcome.example.line,
        "question": outcome.id,
        "instructions": _shortened(render(question.instructions)),
        "state": _shortened(render(outcome.example.request.state)),
        "label": question.keys[prediction.label],
        "answer": question.keys[prediction.choice],
        "probability": prediction.top,
    }


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
