"""From probabilities to the protocol's answers, by TypeSafe's formulas."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker.checkpoint.decision_settings import QuestionType
from stoker.decisions.questions import Question

Floats = NDArray[np.float64]


def log_softmax(logits: ArrayLike) -> Floats:
    values = np.asarray(logits, np.float64)
    return np.asarray(values - np.logaddexp.reduce(values))


def confidence(kind: QuestionType, probabilities: ArrayLike) -> float:
    """A noul's answer has none, but is compared with the threshold for thinking as a choice of two."""
    p = np.asarray(probabilities, np.float64)
    if len(p) == 1:
        return 1.0
    if kind != "score":
        return max(0.0, float((p.max() - 1 / len(p)) / (1 - 1 / len(p))))
    levels = np.arange(len(p))
    return max(0.0, float(1 - p @ abs(levels - p.argmax()) / abs(levels - levels.mean()).mean()))


def answer(question: Question, logits: Floats, temperature: float) -> dict[str, Any]:
    """Every type has `probabilities` and `temperature`, beside the protocol's own fields."""
    p = np.exp(log_softmax(logits / temperature))
    own: dict[str, Any]
    if question.type == "noul":
        own = {"noul": float(p[1])}
    elif question.type == "choice":
        own = {"choice": question.keys[p.argmax()], "confidence": confidence("choice", p)}
    else:
        legend = dict(zip(question.keys, question.descriptions, strict=True))
        own = {"score": float(p @ np.arange(len(p))), "confidence": confidence("score", p), "legend": legend}
    probabilities = dict(zip(question.keys, p.tolist(), strict=True))
    return {"type": question.type, **own, "probabilities": probabilities, "temperature": temperature}
