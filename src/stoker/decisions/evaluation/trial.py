"""Putting labelled examples to a decider, and what came of each question."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.decisions.answers import confidence
from stoker.decisions.evaluation.decider import Asking, Decider
from stoker.decisions.fitting import Pair, tempered
from stoker.decisions.labelled import Example, read_example, request_body
from stoker.decisions.metrics import Floats, Prediction
from stoker.decisions.questions import Question
from stoker.errors import StokerError
from stoker.system.progress import Progress, no_progress, tracked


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


@dataclass(frozen=True)
class Reading:
    """An answer as it was served. `temperature` is None if the server does not say."""

    prediction: Prediction
    temperature: float | None

    @property
    def uncalibrated(self) -> Prediction:
        return tempered(self.prediction, 1 / (self.temperature or 1))

    def at(self, temperature: float) -> "Reading":
        return Reading(tempered(self.prediction, temperature / (self.temperature or 1)), temperature)


@dataclass(frozen=True)
class Outcome:
    """`review` is None unless the model has an accuracy target."""

    example: Example
    id: str
    direct: Reading
    thought: Reading | None = None
    thinking_tokens: int = 0
    review: bool | None = None

    @property
    def question(self) -> Question:
        return self.example.request.questions[self.id]

    @property
    def final(self) -> Reading:
        return self.thought or self.direct

    @property
    def confidence(self) -> float:
        return confidence(self.question.type, self.final.prediction.probabilities)

    @property
    def pair(self) -> Pair:
        direct = self.direct.prediction
        return Pair(direct, confidence(self.question.type, direct.probabilities), self.final.prediction)


@dataclass(frozen=True)
class Trial:
    """`latencies` has the seconds of each request, and `seconds` those of them all, `concurrency` at a time."""

    model: str
    data: str
    outcomes: Sequence[Outcome]
    latencies: Sequence[float]
    seconds: float
    concurrency: int


def run_trial(
    asking: Asking, decider: Decider, path: Path, examples: Sequence[Example], progress: Progress = no_progress
) -> Trial:
    requests = [(each.line, request_body(each.record)) for each in examples]
    asking.check(decider, path, tracked(requests, "Checking", len(requests), progress))
    replies = asking.replies(decider, path, requests)
    outcomes: list[Outcome] = []
    model, latencies, began = asking.config.model, [], time.perf_counter()
    with progress("Deciding", len(examples)) as advance:
        for example, (response, seconds) in zip(examples, replies, strict=True):
            outcomes += [_outcome(example, id, response["answers"][id]) for id in example.golds]
            latencies.append(seconds)
            model = str(response.get("model", model))
            advance(1)
    return Trial(model, str(path), outcomes, latencies, time.perf_counter() - began, asking.concurrency)


def sampled(examples: Sequence[Example], count: int | None, seed: int = 0) -> Sequence[Example]:
    """Not the first `count`, since files are often sorted by label."""
    if count is None or count >= len(examples):
        return examples
    return sorted(random.Random(seed).sample(examples, count), key=lambda each: each.line)


def with_options_shuffled(examples: Sequence[Example], seed: int = 0) -> list[Example]:
    """Each choice gets an order of its own. A score's levels have a meaning in theirs, and keep it."""
    rng = random.Random(seed)

    def shuffled(question: dict[str, Any]) -> dict[str, Any]:
        if question["type"] != "choice":
            return question
        options = list(question["criteria"].items())
        return question | {"criteria": dict(rng.sample(options, len(options)))}

    def turned(record: Mapping[str, Any]) -> dict[str, Any]:
        return {**record, "questions": {id: shuffled(each) for id, each in record["questions"].items()}}

    return [read_example(each.line, turned(each.record)) for each in examples]


def _outcome(example: Example, id: str, answer: Mapping[str, Any]) -> Outcome:
    question, gold = example.request.questions[id], example.golds[id]

    def reading(of: Mapping[str, Any]) -> Reading:
        prediction = Prediction(question.type, probabilities_of(question, of), gold.label, gold.target, question.keys)
        return Reading(prediction, of.get("temperature"))

    if thinking := thinking_of(answer):
        return Outcome(
            example, id, reading(thinking["direct"]), reading(answer), thinking["tokens"], answer.get("review")
        )
    return Outcome(example, id, reading(answer), review=answer.get("review"))
