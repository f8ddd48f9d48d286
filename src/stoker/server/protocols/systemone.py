"""TypeSafe's System One API for typed decisions, with kev's additions."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from stoker.config import ServerConfig
from stoker.decisions.deliberation import Deliberation
from stoker.decisions.questions import DecisionRequest, ShapeError, read_request
from stoker.llm.model import Model
from stoker.server.exchange import StagedExchange
from stoker.server.http.bodies import Json, whole
from stoker.server.http.errors import problem_of
from stoker.server.protocol import Call, ModelRoute, Protocol, Route

_TYPES = {
    "api_usage_error": "api_usage_error",
    "model_not_found": "api_usage_error",
    "context_length_exceeded": "max_tokens_exceeded",
    "invalid_api_key": "authentication_error",
}
_MOST_PERMUTATIONS = 64
CLIENTS_DEFAULTS = ("jev-latest", "kev-latest")


def refusal(error: Exception) -> tuple[int, Json]:
    problem = problem_of(error)
    if isinstance(error, ShapeError):
        return 422, {"detail": [{"type": error.code, "loc": ["body", *error.location], "msg": error.problem}]}
    if problem.code == "invalid_json":
        return 422, {"detail": [{"type": "json_invalid", "loc": ["body"], "msg": problem.message}]}
    if problem.code in _TYPES:
        status = 400 if problem.status == 404 else problem.status
        return status, {"detail": {"error_type": _TYPES[problem.code], "message": problem.message}}
    return problem.status, {"detail": problem.message}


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


def systemone_protocol(config: ServerConfig) -> Protocol:
    """The names that clients send by default mean the first model, unless a model or an alias has taken them."""
    taken = [name for each in config.each_model() for name in (each.name, *each.adapters)]
    free = [
        name
        for name in CLIENTS_DEFAULTS
        if name not in taken and not any(fnmatchcase(name, pattern) for pattern, _ in config.aliases)
    ]
    named = partial(_model_name, free)
    return Protocol(
        [
            ModelRoute("/v1/systemone", together),
            ModelRoute("/v1/systemone/separate", separately),
            ModelRoute("/v1/systemone/permute", permuted, model_name=lambda body: named(body.get("request"))),
            Route("GET", "/v1/models", partial(_list_models, free)),
            Route("GET", "/v1/systemone/identity", partial(_identity, free)),
        ],
        model_name=named,
        prefix="/v1/systemone",
        header="x-typesafe-sdk",
        refusal=refusal,
        request_id_header="x-typesafe-request-id",
    )


def _model_name(free: list[str], body: object) -> str | None:
    name = body.get("model") if isinstance(body, dict) else None
    if not isinstance(name, str | None):
        raise ShapeError(("model",), "must be a string", "string_type")
    return None if name in free else name


async def _identity(free: list[str], call: Call) -> Json:
    """For a client that resumes, and must not mix two models' answers, or that asks what the model was tuned on."""
    entry, name = call.pool.find(_model_name(free, dict(call.params)))
    with call.pool.using(entry) as ready:
        model = await ready
    identity, head = model.identity, model.named(name).decisions
    return {
        "model": name,
        "identity": identity and await asyncio.to_thread(lambda: identity.digest),
        "questions": head.questions,
        "target_accuracy": head.settings.target and head.settings.target.accuracy,
    }


async def _list_models(free: list[str], call: Call) -> Json:
    day = datetime.fromtimestamp(call.pool.created, UTC).date().isoformat()
    cards = []
    defaults = (name for name in CLIENTS_DEFAULTS if not (call.pool.is_library and name in free))
    for asked in dict.fromkeys((*call.pool.names, *defaults)):
        entry, name = call.pool.find(None if asked in free else asked)
        what = "Served by stoker" if name == entry.name else f"An adapter of {entry.name}"
        cards.append({"name": asked, "description": what if asked == name else f"Means {name}", "release_date": day})
    return {"models": cards}
