"""The three ways of asking: all questions at once, one at a time, and one choice in several orders."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stoker.decisions.deliberation import Deliberation
from stoker.decisions.questions import DecisionRequest, ShapeError, read_request
from stoker.llm.model import Model
from stoker.server.exchange import StagedExchange
from stoker.server.http.bodies import Json, whole

_MOST_PERMUTATIONS = 64


class DecisionExchange(StagedExchange):
    """Answers `requests` one after another, and has `word` make one answer of their responses."""

    def __init__(self, model: Model, requests: Sequence[DecisionRequest], word: Callable[[list[Json]], Json]) -> None:
        self._waiting = (Deliberation(model, each) for each in requests)
        self._current = next(self._waiting)
        self._responses: list[Json] = []
        self._word = word
        super().__init__(self._current.job, streamed=False)

    def advance(self) -> bool:
        if not self._current.advance():
            self._responses.append(self._current.response())
            if not (following := next(self._waiting, None)):
                return False
            self._current = following
        self.earlier_jobs.append(self.job)
        self.job = self._current.job
        return True

    def answer(self) -> Json:
        return self._word(self._responses)


def together(model: Model, body: Json) -> DecisionExchange:
    return DecisionExchange(model, [read_request(body)], lambda responses: responses[0])


def separately(model: Model, body: Json) -> DecisionExchange:
    request = read_request(body)
    Deliberation(model, request)  # so that nothing runs unless all of it can

    def summed(responses: list[Json]) -> Json:
        return {
            "model": model.name,
            "answers": {name: answer for each in responses for name, answer in each["answers"].items()},
            "usage": {count: sum(each["usage"][count] for each in responses) for count in responses[0]["usage"]},
            "latency_ms": round(sum(each["latency_ms"] for each in responses), 1),
        }

    alone = [replace(request, questions={name: question}) for name, question in request.questions.items()]
    return DecisionExchange(model, alone, summed)


def permuted(model: Model, body: Json) -> DecisionExchange:
    request, name = _inner_request(body), body.get("question")
    if not isinstance(name, str) or name not in request.questions or request.questions[name].type != "choice":
        raise ShapeError(("question",), "must be the id of a choice question in the request", "value_error")
    question, count = request.questions[name], _integer(body, "n_perm", 6)
    if not 1 <= count <= _MOST_PERMUTATIONS:
        raise ShapeError(("n_perm",), f"must be from 1 to {_MOST_PERMUTATIONS}", "value_error")
    shuffler, orders = random.Random(_integer(body, "seed", 0)), [list(range(len(question.keys))) for _ in range(count)]
    for order in orders[1:]:
        shuffler.shuffle(order)

    def compared(responses: list[Json]) -> Json:
        latency = round(responses[0]["latency_ms"] / count, 1)  # the runs share a batch
        runs = [
            {"order": list(each["probabilities"]), "latency_ms": latency}
            | {field: each[field] for field in ("probabilities", "choice")}
            for each in responses[0]["answers"].values()
        ]
        values = {key: [run["probabilities"][key] for run in runs] for key in question.keys}
        return {
            "runs": runs,
            "argmax_stable": len({run["choice"] for run in runs}) == 1,
            "spread": {key: max(each) - min(each) for key, each in values.items()},
        }

    questions = {f"{name} #{run}": question.reordered(order) for run, order in enumerate(orders, 1)}
    return DecisionExchange(model, [replace(request, questions=questions)], compared)


def _inner_request(body: Json) -> DecisionRequest:
    if not isinstance(inner := body.get("request"), dict):
        raise ShapeError(("request",), "must be an object", "dict_type" if "request" in body else "missing")
    try:
        return read_request(inner)
    except ShapeError as error:
        raise ShapeError(("request", *error.location), error.problem, error.code or "") from None


def _integer(body: Json, name: str, default: int) -> int:
    value: Any = whole(body.get(name, default))
    if type(value) is not int:
        raise ShapeError((name,), "must be a whole number", "int_type")
    return value
