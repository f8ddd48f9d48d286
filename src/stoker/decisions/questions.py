"""A request for decisions, read from the System One protocol's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from stoker.checkpoint.decision_settings import OVERRIDES, QUESTION_TYPES, DecisionSettings, QuestionType
from stoker.errors import RequestError

Content = str | Mapping[str, Any] | list[Any]
Location = tuple[str | int, ...]
MOST_OPTIONS = 255
_DEEPEST = 32
_FIELDS = ("model", "state", "questions", *OVERRIDES)


class ShapeError(RequestError):
    """A field is missing or of the wrong type. `code` is pydantic's name for the fault, as in the protocol."""

    def __init__(self, location: Location, problem: str, code: str) -> None:
        super().__init__(f"{_path(location)} {problem}", _path(location), code)
        self.location, self.problem = location, problem


@dataclass(frozen=True)
class Question:
    """`keys` name the options: a choice's names, "false" and "true", or "0", "1" and so on."""

    type: QuestionType
    instructions: Content | None
    keys: tuple[str, ...]
    descriptions: tuple[Content | None, ...]

    def reordered(self, order: list[int]) -> "Question":
        """The choice that shows option `order[i]` in place `i`."""
        keys, descriptions = zip(*((self.keys[each], self.descriptions[each]) for each in order), strict=True)
        return replace(self, keys=keys, descriptions=descriptions)


@dataclass(frozen=True)
class DecisionRequest:
    """`overrides` replace the model's own `DecisionSettings`."""

    state: Content
    questions: Mapping[str, Question]
    overrides: Mapping[str, Any] = field(default_factory=dict)


def read_request(body: Mapping[str, Any]) -> DecisionRequest:
    """Raises ShapeError, or RequestError for what is well formed but over a limit or not supported."""
    for name, value in body.items():
        if name == "assets" and value is not None:
            raise RequestError("assets is not supported: decisions read only text", name, "api_usage_error")
        if name not in (*_FIELDS, "assets"):
            raise RequestError(f"unknown field {name!r:.80}; there are {', '.join(_FIELDS)}", name, "api_usage_error")
    state = _content(_required(body, "state", ()), ("state",))
    overrides = {name: body[name] for name in OVERRIDES if body.get(name) is not None}
    return DecisionRequest(state, read_questions(_required(body, "questions", ())), read_overrides(overrides))


def read_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        try:
            msgspec.convert({name: value}, DecisionSettings)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0].replace("`", "")
            problem = "must be never, always or auto" if name == "thinking" else f"is not valid: {problem}"
            raise ShapeError((name,), problem, "value_error") from None
    return dict(given)


def read_questions(questions: object) -> dict[str, Question]:
    if not (named := _object(questions, ("questions",))):
        raise ShapeError(("questions",), "must have at least one question", "too_short")
    return {name: read_question(each, ("questions", name)) for name, each in named.items()}


def read_question(question: object, where: Location = ()) -> Question:
    """Other fields, such as a labelled file's `label`, are left alone."""
    fields = _object(question, where)
    kind = _required(fields, "type", where)
    if kind not in QUESTION_TYPES:
        path = _path((*where, "type"))
        raise RequestError(f"{path} must be noul, choice or score, not {kind!r:.40}", path, "api_usage_error")
    where = *where, kind
    instructions = _optional_content(fields.get("instructions"), (*where, "instructions"))
    criteria = fields.get("criteria") if kind == "noul" else _required(fields, "criteria", where)
    options = _OPTIONS[kind](criteria, (*where, "criteria"))
    if not 1 <= len(options) <= MOST_OPTIONS:
        path = _path((*where, "criteria"))
        raise RequestError(f"{path} must have 1 to {MOST_OPTIONS} options, not {len(options)}", path)
    if kind == "noul" and not (instructions or any(options.values())):
        raise RequestError(f"{_path(where)} needs instructions or criteria", _path(where))
    return Question(kind, instructions, tuple(options), tuple(options.values()))


def _noul_options(criteria: object, where: Location) -> Mapping[str, Content | None]:
    options = {"false": None, "true": None, **_choice_options({} if criteria is None else criteria, where)}
    for name in list(options)[2:]:
        raise ShapeError((*where, name), 'is neither "true" nor "false"', "extra_forbidden")
    return options


def _choice_options(criteria: object, where: Location) -> Mapping[str, Content | None]:
    return {name: _optional_content(each, (*where, name)) for name, each in _object(criteria, where).items()}


def _score_options(criteria: object, where: Location) -> Mapping[str, Content | None]:
    if not isinstance(criteria, list | tuple):
        raise ShapeError(where, "must be an array of levels, lowest first", "list_type")
    if not criteria:
        raise ShapeError(where, "must have at least one level", "too_short")
    return {str(level): _content(each, (*where, level)) for level, each in enumerate(criteria)}


_OPTIONS = {"noul": _noul_options, "choice": _choice_options, "score": _score_options}


def _required(holder: Mapping[str, Any], name: str, where: Location) -> Any:
    if name not in holder:
        raise ShapeError((*where, name), "is required", "missing")
    return holder[name]


def _object(value: object, where: Location) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ShapeError(where, "must be an object", "dict_type")
    return value


def _optional_content(value: object, where: Location) -> Content | None:
    return None if value is None else _content(value, where)


def _content(value: object, where: Location) -> Content:
    if not isinstance(value, str | Mapping | list | tuple):
        raise ShapeError(where, "must be a string, an object or an array", "string_type")
    _check_json(value, where, 0)
    return list(value) if isinstance(value, tuple) else value


def _check_json(value: object, where: Location, depth: int) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth == _DEEPEST:
            raise RequestError(f"{_path(where)} is nested more than {_DEEPEST} deep", _path(where))
        for each in value.values() if isinstance(value, Mapping) else value:
            _check_json(each, where, depth + 1)
    elif not isinstance(value, str | int | float | None):
        raise ShapeError(where, f"holds a {type(value).__name__}, which JSON does not have", "json_type")


def _path(location: Location) -> str:
    """Without the question's type, which the protocol puts after its id."""
    shown = (*location[:2], *location[3:]) if location[2:3] and location[2] in QUESTION_TYPES else location
    return ".".join(f"{each!s:.80}" for each in shown)


# JSON content as the text that a model reads. These are kev's rules, on which its checkpoints depend.


def render(content: object, depth: int = 0) -> str:
    indent = "  " * depth
    if isinstance(content, Mapping):
        return "\n".join(
            f"{indent}{key}:\n{render(value, depth + 1)}"
            if isinstance(value, Mapping | list | tuple)
            else f"{indent}{key}: {render(value)}"
            for key, value in content.items()
        )
    if isinstance(content, list | tuple):
        return "\n".join(f"{indent}- {render(item, depth + 1).lstrip()}" for item in content)
    return "" if content is None else str(content)


def option_names(question: Question) -> tuple[str, ...]:
    return ("no", "yes") if question.type == "noul" else question.keys


def option_texts(question: Question) -> list[str]:
    if question.type == "score":
        return [render(level) for level in question.descriptions]
    return [
        name if description in (None, "") else f"{name}: {render(description)}"
        for name, description in zip(option_names(question), question.descriptions, strict=True)
    ]
