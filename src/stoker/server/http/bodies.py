"""JSON bodies into typed requests, with errors that name the field."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.errors import HttpError

Json = dict[str, Any]
T = TypeVar("T", bound=msgspec.Struct)

MAX_DEPTH = 256

_LOCATED = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<path>.*?)(?:\[\.\.\.\])?`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
# An escaped backslash or a whole pair is passed over, and what is left is half of a pair.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


class _Naming(msgspec.Struct):
    model: str | None = None


class _Salting(msgspec.Struct):
    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None


def parse_object(data: bytes, what: str = "the body") -> Json:
    if b"\\ud" in data or b"\\uD" in data:
        # JavaScript cuts strings inside emoji, and a client resends the half with every later turn.
        data = _SURROGATES.sub(lambda found: found[1] or rb"\ufffd", data)
    try:
        value = msgspec.json.decode(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError(f"{what} is not valid UTF-8", code="invalid_json") from None
    except RecursionError:
        raise _too_deep(what) from None
    except msgspec.DecodeError as error:
        problem = str(error).removeprefix("JSON is malformed: ")
        raise RequestError(f"{what} is not valid JSON: {problem}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object", code="invalid_json")
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH and _is_too_deep(value):
        raise _too_deep(what)
    return value


def _is_too_deep(value: Json) -> bool:
    """A level at a time. Code that walks a schema would run out of stack well before the decoder does."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (each for holder in level for each in (holder.values() if type(holder) is dict else holder))
        level = [each for each in members if type(each) in (dict, list)]
    return bool(level)


def _too_deep(what: str) -> RequestError:
    return RequestError(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels", code="invalid_json")


def convert(body: Json, schema: type[T]) -> T:
    """Check the types of the fields that `schema` knows. Null counts as absent, but `max_tokens: null` is no limit."""
    given = {name: whole(value) for name, value in body.items() if value is not None or name == "max_tokens"}
    try:
        return msgspec.convert(given, schema, str_keys=True)
    except msgspec.ValidationError as error:
        if located := _LOCATED.fullmatch(str(error)):
            problem = located["problem"].replace("`", "")
            if problem.startswith("Invalid enum") and (
                choices := _choices(get_type_hints(schema).get(located["path"]))
            ):
                problem += f"; it must be one of {', '.join(choices)}"
            raise RequestError(f"{located['path']}: {problem[0].lower()}{problem[1:]}", located["path"]) from None
        if missing := _MISSING.fullmatch(str(error)):
            raise RequestError(f"{missing[1]} is required", missing[1]) from None
        raise RequestError(str(error)) from None


def _choices(hint: object) -> list[str]:
    if get_origin(hint) is Literal:
        return [str(each) for each in get_args(hint)]
    return [choice for each in get_args(hint) for choice in _choices(each)]


def whole(value: object) -> object:
    """Dataframes and some JSON writers spell 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def choose_model(model: Model, name: str | None) -> Model:
    if name and name not in model.names:
        raise unknown_model(name, model.names)
    return model.named(name or model.name)


def for_tenant(model: Model, body: Json) -> tuple[Model, Json]:
    """Takes `cache_salt` out of the body, and applies it to the model."""
    salt = convert({"cache_salt": body.get("cache_salt")}, _Salting).cache_salt
    return model.salted(salt) if salt else model, {name: body[name] for name in body if name != "cache_salt"}


def unknown_model(name: str, known: Iterable[str], hint: str = "") -> HttpError:
    message = f"the model {name!r:.200} does not exist; this server has {', '.join(map(repr, known))}{hint}"
    return HttpError(404, message, "model", "model_not_found")


def model_named_in(body: Json) -> str | None:
    return convert({"model": body.get("model")}, _Naming).model


def required_model(body: Json) -> str:
    if name := model_named_in(body):
        return name
    raise RequestError("model is required; /v1/models lists the names", "model")


@contextmanager
def wire_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name the fields that the client sent, where the engine calls them something else."""
    try:
        yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        # Clients recognise an overlong prompt by its wording.
        message = str(error) if error.code else re.sub(rf"^{error.param}\b", name, str(error))
        raise RequestError(message, name, error.code) from None
