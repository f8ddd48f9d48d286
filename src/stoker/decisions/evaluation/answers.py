"""Reading an answer, whichever server gave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.decisions.metrics import Floats
from stoker.decisions.questions import Question
from stoker.errors import StokerError


def probabilities_of(question: Question, answer: Mapping[str, Any]) -> Floats:
    """In the order of the question's keys. They are normalised, since some servers round."""
    try:
        if question.type == "noul" and "probabilities" not in answer:
            given = np.array([1 - answer["noul"], answer["noul"]], np.float64)
        else:
            given = np.array([answer["probabilities"][key] for key in question.keys], np.float64)
        if given.min() >= 0 and 0 < (total := float(given.sum())) < np.inf:
            return given / total
    except (KeyError, TypeError, ValueError):
        pass
    raise StokerError(f"an answer has no probability for each of its options: {answer!r:.200}")


def thinking_of(answer: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The direct answer and the cost of an answer that thought, as stoker reports them."""
    thinking = answer.get("thinking")
    return thinking if isinstance(thinking, Mapping) and "direct" in thinking else None
