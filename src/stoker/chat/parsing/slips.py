"""Reads calls that are not in their model's format, yet have one evident meaning.

No JSON repair library is used: those guess at broken values, and a client would run the guess.
"""

import re
from collections.abc import Collection

from stoker.chat.conversation import ToolCall
from stoker.chat.parsing.calls import as_call
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.chat.parsing.values import bracketed, from_json

_TAGS = ("tool_call", "tool_calls", "tools", "function_call", "function")
_CLOSING_TAGS = tuple(f"</{tag}>" for tag in _TAGS)
OPENING_TAGS = tuple(f"<{tag}>" for tag in _TAGS)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_KEYS = frozenset(("name", "type", "id", "function", *_ARGUMENTS))
_QUOTED_KEYS = tuple(quote + key + quote for key in _KEYS for quote in "\"'")
_WORD = re.compile(r"\w*")
_BETWEEN = re.compile(r"[\s,;]*")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?P<single>(?:[^'\\]|\\.)*)'|,(?=\s*[}\]])|True|False|None""", re.DOTALL)
_AS_JSON = {",": "", "True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"', re.DOTALL)


def json_calls(source: Source, names: Collection[str], markers: Collection[str] = ()) -> Wait[list[ToolCall]]:
    """Calls of `names` as JSON objects, perhaps in a list, in a code fence, or after tags or `markers`."""
    yield from _skip(source, *OPENING_TAGS, *markers)
    if fenced := (yield from source.accept("```")):
        yield from source.run(_WORD)
    yield from _skip(source, *OPENING_TAGS, *markers)
    listed = yield from source.accept("[")
    yield from source.run()
    calls = [(yield from _call(source, names))]
    while (yield from source.peek("{")):
        calls.append((yield from _call(source, names)))
    if listed and not (yield from source.accept("]")):
        raise MalformedError
    yield from _skip(source, "}", *_CLOSING_TAGS)
    if fenced:
        yield from source.accept("```")
        yield from _skip(source, *_CLOSING_TAGS)
    return calls


def _skip(source: Source, *markers: str) -> Wait[None]:
    yield from source.run()
    while (yield from source.accept(*markers)):
        yield from source.run()


def _call(source: Source, names: Collection[str]) -> Wait[ToolCall]:
    if not (yield from source.accept("{")):
        raise MalformedError
    yield from source.run()
    if not (yield from source.peek(*_QUOTED_KEYS)):  # at once, so that an answer in JSON still streams
        raise MalformedError
    found = from_json(_TOKEN.sub(_as_json, (yield from bracketed(source, "{", '"', "'", opened=True, forgiving=True))))
    yield from source.run(_BETWEEN)
    call = found["function"] if isinstance(found.get("function"), dict) else found
    name, given = call.get("name", call.get("function")), [call[key] for key in _ARGUMENTS if key in call]
    # Any other key, such as a description, shows that it is data about a tool.
    if not (isinstance(name, str) and name in names and len(given) == 1 and {*found, *call} <= _KEYS):
        raise MalformedError
    return as_call(name, given[0])


def _as_json(token: re.Match[str]) -> str:
    """Python's quotes and constants, and a comma before a closing bracket."""
    if token["single"] is None:
        return _AS_JSON.get(token[0], token[0])
    return '"' + _QUOTE_OR_ESCAPE.sub(lambda each: _AS_JSON.get(each[0], each[0]), token["single"]) + '"'
