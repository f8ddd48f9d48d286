"""Files of labelled requests, in kev's format: each question has a `label`, a soft `target`, or both."""

import json
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.config.sources import closest
from stoker.decisions.metrics import TIER_WEIGHTS
from stoker.decisions.questions import DecisionRequest, Question, read_request, render
from stoker.errors import RequestError
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import Json, json_lines

_NOTES = ("id", "src", "tier")
_ASKED = ("type", "instructions", "criteria")
_QUESTION_KEYS = frozenset((*_ASKED, *_NOTES, "label", "target", "chains"))
_NOUL_SPELLINGS = {"no": "false", "0": "false", "yes": "true", "1": "true"}


@dataclass(frozen=True)
class Gold:
    """`label` indexes the question's `keys`. `target` sums to 1, and is one-hot unless the file gives one."""

    label: int
    target: tuple[float, ...]
    chains: tuple[str, ...] = ()
    tier: str | None = None


@dataclass(frozen=True)
class Example:
    """`record` is the line as it was written."""

    line: int
    request: DecisionRequest
    golds: Mapping[str, Gold]
    record: Mapping[str, Any]


def read_labelled(path: Path, progress: Progress = no_progress) -> list[Example]:
    """Raises one ConfigError that names the bad lines."""
    return json_lines(path, read_example, progress)


def read_example(line: int, record: Mapping[str, Any]) -> Example:
    request, golds = read_request(request_body(record)), {}
    for name, question in request.questions.items():
        fields = record["questions"][name]
        try:
            golds[name] = _gold(question, fields, fields.get("tier", record.get("tier")))
        except RequestError as error:
            raise RequestError(f"question {name!r:.80} {error}") from None
    return Example(line, request, golds, record)


def request_body(record: Mapping[str, Any]) -> dict[str, Any]:
    """A line as the protocol takes it: without its labels, or notes such as `id` and `_meta`."""
    body = {name: value for name, value in record.items() if name not in _NOTES and not name.startswith("_")}
    if isinstance(questions := body.get("questions"), Mapping):
        body["questions"] = {
            name: _asked(name, each) if isinstance(each, Mapping) else each for name, each in questions.items()
        }
    return body


def _asked(name: str, question: Mapping[str, Any]) -> dict[str, Any]:
    for key in question.keys() - _QUESTION_KEYS:
        if not key.startswith("_") and (meant := closest(key.lower(), _QUESTION_KEYS - question.keys())):
            raise RequestError(f"question {name!r:.80} has the unknown key {key!r:.80} (did you mean {meant!r}?)")
    return {key: question[key] for key in _ASKED if key in question}


def overlap(seen: Sequence[Example], others: Sequence[Example]) -> list[int]:
    """The lines of `others` that ask what `seen` also asks of the same state, in whatever order of options."""
    known = {each for example in seen for each in _identities(example)}
    return [example.line for example in others if not known.isdisjoint(_identities(example))]


def fixed_questions(examples: Sequence[Example]) -> Json:
    """Those whose id stands for the same question wherever it is asked, as a request gives them."""
    first: dict[str, tuple[Question, Json]] = {}
    changed = set()
    for example in examples:
        for name, question in example.request.questions.items():
            if first.setdefault(name, (question, example.record["questions"][name]))[0] != question:
                changed.add(name)
    return {name: _asked(name, fields) for name, (_, fields) in first.items() if name not in changed}


def plain_state(example: Example) -> str:
    """Equal for states that differ only in case, spaces or how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", render(example.request.state)).casefold().split())


def _identities(example: Example) -> list[str]:
    state = plain_state(example)
    return [
        json.dumps([state, each.instructions, dict(zip(each.keys, each.descriptions, strict=True))], sort_keys=True)
        for each in example.request.questions.values()
    ]


def _gold(question: Question, fields: Mapping[str, Any], tier: object) -> Gold:
    label, weights, chains = fields.get("label"), fields.get("target"), fields.get("chains") or []
    if label is None and weights is None:
        raise RequestError("has no label")
    if not isinstance(chains, list) or not all(isinstance(each, str) for each in chains):
        raise RequestError("has chains that are not a list of texts")
    if tier is not None and not (isinstance(tier, str) and tier in TIER_WEIGHTS):
        raise RequestError(f"has the tier {tier!r:.40}, which is none of {', '.join(TIER_WEIGHTS)}")
    target = _target(question, weights) if weights is not None else None
    index = target.index(max(target)) if target and label is None else _index(question, label, "label")
    one_hot = tuple(float(place == index) for place in range(len(question.keys)))
    return Gold(index, target or one_hot, tuple(chains), tier)


def _target(question: Question, weights: object) -> tuple[float, ...]:
    if not isinstance(weights, Mapping) or not all(type(each) in (int, float) for each in weights.values()):
        raise RequestError("has a target that is not an object with a number for each option")
    if not all(0 <= each < 1e300 for each in weights.values()) or not any(weights.values()):
        raise RequestError("has a target whose weights are negative, too large or all 0")
    target, total = [0.0] * len(question.keys), math.fsum(weights.values())
    for key, weight in weights.items():
        target[_index(question, key, "target")] += weight / total
    return tuple(target)


def _index(question: Question, value: object, field: str) -> int:
    # Dataframes spell 2 as 2.0.
    plain = int(value) if isinstance(value, float) and value.is_integer() else value
    key = plain if isinstance(plain, str) else json.dumps(plain)
    if question.type == "noul":
        key = _NOUL_SPELLINGS.get(key.lower(), key.lower())
    if question.type == "score" and isinstance(value, str) and value in question.descriptions:
        level = question.descriptions.index(value)
        if key != str(level) and (field == "label" or key not in question.keys):
            raise RequestError(
                f"has the {field} {value!r:.80}, a level's text; give its number from 0, which is {level}"
            )
    if key in question.keys:
        return question.keys.index(key)
    if question.type == "choice":
        meant = closest(key.lower(), question.keys)
        hint = f"did you mean {meant!r}?" if meant else f"its options are {', '.join(question.keys):.200}"
    else:
        hint = "it must be " + (
            "true or false" if question.type == "noul" else f"a level from 0 to {question.keys[-1]}"
        )
    raise RequestError(f"has the unknown {field} {value!r:.80} ({hint})")
