"""Arguments in JSON and its kin: where they end, and what they mean."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any, NamedTuple

from stoker.chat.formats.pattern import GEMMA_QUOTE, Slot
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.chat.schema import type_of

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CONSTANTS = {"true": True, "false": False, "null": None}
_GEMMA_TOKEN = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?P<word>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?P<colon>:?)', re.DOTALL
)

_LOOSE_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*+"?|'(?P<single>(?:[^'\\]|\\.)*+)'?|,(?=\s*[}\]])|True|False|None""", re.DOTALL
)
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON = {",": "", "True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}
_PYTHON_TOKEN = re.compile(
    r"""(?P<string>(?P<quote>'{3}|"{3}|['"])(?:\\.|(?!(?P=quote)).)*+(?P=quote))|(?<=[(,])\s*+(?P<key>[\w.-]++)\s*+=""",
    re.DOTALL,
)
_CONTROL = re.compile(r"\\.|[\0\n\r]", re.DOTALL)
_AS_PYTHON = {"\0": r"\x00", "\n": r"\n", "\r": r"\r", r"\/": "/"}

Sink = Callable[[str], object]


def bracketed(
    source: Source,
    opening: str,
    *quotes: str,
    opened: bool = False,
    forgiving: bool = False,
    inner_quotes: bool = False,
    follower: Sink = len,
) -> Wait[str]:
    """From `opening`, unless that is already `opened`, to its partner. Brackets and markers in strings mean nothing.

    If `forgiving`, the last brace may be missing between an inner object and a tag. With `inner_quotes`, a single
    quote ends its string only before punctuation, and is otherwise escaped. `follower` gets the text as it is read.
    """
    yield from source.run()
    if not opened and not (yield from source.accept(opening)):
        raise MalformedError
    pieces: list[str] = []

    def add(piece: str) -> None:
        pieces.append(piece)
        follower(piece)

    add(opening)
    depth = 1
    while depth:
        marker = yield from source.pass_on(add, *"{}[]()<`", *quotes)
        if forgiving and marker == "<" and depth == 1 and (text := "".join(pieces).rstrip()).endswith("}"):
            return text + "}"
        if marker is None or marker in ("<", "`"):
            raise MalformedError
        yield from source.accept(marker)
        add(marker)
        if marker in quotes:
            yield from _rest_of_string(source, marker, add, inner_quotes and marker == "'")
        else:
            depth += 1 if marker in "{[(" else -1
    return "".join(pieces)


def _rest_of_string(source: Source, quote: str, add: Sink, inner_quotes: bool) -> Wait[None]:
    while marker := (yield from source.pass_on(add, quote, *Notation.escapes(quote))):
        yield from source.accept(marker)
        if marker != quote:
            add(marker + (yield from source.character()))
            continue
        space = (yield from source.run()) if inner_quotes else ""
        if not inner_quotes or (yield from source.peek(*",:)]}")):
            add(quote + space)
            return
        add("\\" + quote + space)
    raise MalformedError


def from_json(text: str) -> Any:
    """Models do put raw newlines in strings."""
    try:
        return _checked(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        raise MalformedError from None


def from_loose_json(text: str) -> Any:
    """It may have Python's quotes and constants, and a comma before a closing bracket."""

    def as_json(token: re.Match[str]) -> str:
        if token["single"] is None:
            return _AS_JSON.get(token[0], token[0])
        return '"' + _QUOTE_OR_ESCAPE.sub(lambda each: _AS_JSON.get(each[0], each[0]), token["single"]) + '"'

    with suppress(MalformedError):
        return from_json(text)
    return from_json(_LOOSE_TOKEN.sub(as_json, text))


def from_gemma(text: str) -> Any:
    def as_json(token: re.Match[str]) -> str:
        if token["string"] is not None:
            return json.dumps(token["string"])
        if token["colon"]:
            return json.dumps(token["word"].strip()) + ":"
        return json.dumps(typed(token["word"].strip(), set())) if token["word"] else token[0]

    return from_json(_GEMMA_TOKEN.sub(as_json, text))


def from_python_call(text: str) -> dict[str, Any]:
    """`text` is keyword arguments in parentheses. A key may be a reserved word, and a string may span lines."""

    def as_dictionary(token: re.Match[str]) -> str:
        if token["key"]:
            return f'"{token["key"]}":'
        return _CONTROL.sub(lambda each: _AS_PYTHON.get(each[0], each[0]), token["string"])

    members = _python("{" + _PYTHON_TOKEN.sub(as_dictionary, text)[1:-1] + "}")
    if not isinstance(members, ast.Dict) or not text.endswith(")"):
        raise MalformedError
    return dict(_literal(members))


def typed(text: str, types: Set[str]) -> Any:
    """A bare value, as one of `types`. It stays text if it is none of them, or if that is all it can be."""
    if types == {"string"}:
        return text
    # Templates print Python's True and None, so models write them too.
    for read in (from_json, lambda text: _literal(_python(text.strip())))[: 2 if types else 1]:
        with suppress(MalformedError):
            value = read(text)
            if not isinstance(value, str) and (type_of(value) in types or "string" not in types):
                return value
    return text


def _python(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise MalformedError from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    try:
        # By way of ASCII, which joins the halves of a character that was escaped as in JSON.
        return _checked(json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(node)))))
    except (ValueError, TypeError, RecursionError):
        raise MalformedError from None


def _checked(value: object) -> Any:
    """As a client will read it. Raises ValueError for what JSON in UTF-8 cannot hold: NaN, or half a character."""
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())


class Notation(NamedTuple):
    """`read` takes the whole arguments, and `scalar` one value that holds no others. `after_key` ends a bare key."""

    opening: str
    quotes: tuple[str, ...]
    after_key: str
    read: Callable[[str], Any]
    scalar: Callable[[str], Any]

    @staticmethod
    def escapes(quote: str) -> tuple[str, ...]:
        return () if quote == GEMMA_QUOTE else ("\\",)


_JSON = Notation("{", ('"',), ":", from_loose_json, from_loose_json)
NOTATIONS = {
    Slot.OBJECT: _JSON,
    Slot.JSON: _JSON,
    Slot.GEMMA: Notation("{", (GEMMA_QUOTE, '"'), ":", from_gemma, lambda text: from_gemma(f"[{text}]")[0]),
    Slot.PYTHON: Notation(
        "(", ('"', "'", '"""', "'''"), "=", from_python_call, lambda text: from_python_call(f"(a={text})")["a"]
    ),
}
