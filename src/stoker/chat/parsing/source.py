"""Text that arrives in pieces, read by generators that pause for more, and arguments in JSON or its kin."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Generator, Set
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from stoker.chat.formats.pattern import GEMMA_QUOTE
from stoker.chat.schema import type_of

T = TypeVar("T")
Wait = Generator[None, None, T]
_SPACE = re.compile(r"\s*")
_REREADINGS, _FREE_CHARACTERS = 8, 4096
_CONSTANTS = {"true": True, "false": False, "null": None}
_GEMMA_TOKEN = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?P<word>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?P<colon>:?)', re.DOTALL
)

_LOOSE_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*+"?|'(?P<single>(?:[^'\\]|\\.)*+)'?|,(?=\s*[}\]])|True|False|None""", re.DOTALL
)
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON = {",": "", "True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


# Text that arrives in pieces, read by generators that pause when they need more.
# Nothing is decided until the text settles it, so the way it was cut cannot matter. Nothing is read twice.


class MalformedError(Exception):
    """What began like a tool call is not one."""


class Source:
    """`ended`: no more text will come. `cut`: that is because of a limit, and not by the model's choice."""

    def __init__(self) -> None:
        self.ended = self.cut = False
        self._text, self._at = "", 0
        self._read: list[str] = []
        self._position = self._furthest = self._reread = 0  # in characters

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    @property
    def finished(self) -> bool:
        """The model chose to stop here."""
        return self.exhausted and not self.cut

    @property
    def may_reread(self) -> bool:
        """False once a degenerate reply has had the same text read again and again."""
        return self._reread <= _REREADINGS * self._furthest + _FREE_CHARACTERS

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def unread(self, text: str) -> None:
        """`text` is what was read last."""
        self._furthest = max(self._furthest, self._position)
        self._position, self._reread = self._position - len(text), self._reread + len(text)
        self._read = [self.take_read().removesuffix(text)]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def take_read(self) -> str:
        """All that was read since the last call."""
        read, self._read = self._read, []
        return "".join(read)

    def peek(self, *markers: str) -> Wait[str | None]:
        """The longest of the markers that comes next."""
        longest = max(map(len, markers), default=0)
        while True:
            ahead = self._text[self._at : self._at + longest]
            if self.ended or not any(len(each) > len(ahead) and each.startswith(ahead) for each in markers):
                return max((each for each in markers if ahead.startswith(each)), key=len, default=None)
            yield

    def accept(self, *markers: str) -> Wait[str | None]:
        marker = yield from self.peek(*markers)
        self._advance(self._at + len(marker or ""))
        return marker

    def character(self) -> Wait[str]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._advance(min(self._at + 1, len(self._text)))

    def run(self, characters: re.Pattern[str] = _SPACE) -> Wait[str]:
        """`characters` is a class with a star."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._advance(match.end() if match else self._at))
            if self.ended or self._at < len(self._text):
                return "".join(pieces)
            yield

    def pass_on(self, sink: Callable[[str], object], *markers: str) -> Wait[str | None]:
        """Hands `sink` the text before the first marker, which is returned and left unread."""
        starts = _starts(markers)
        while True:
            match = starts.search(self._text, self._at)
            sink(self._advance(match.start() if match else len(self._text)))
            if match:
                if marker := (yield from self.peek(*markers)):
                    return marker
                sink(self._advance(self._at + 1))
            elif self.ended:
                return None
            else:
                yield

    def until(self, *markers: str) -> Wait[str]:
        pieces: list[str] = []
        yield from self.pass_on(pieces.append, *markers)
        return "".join(pieces)

    def _advance(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        self._read.append(piece)
        self._position += len(piece)
        return piece


@lru_cache(256)
def _starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(each[0]) for each in markers}) or "(?!)")


def bracketed(source: Source, opening: str, *quotes: str, opened: bool = False, forgiving: bool = False) -> Wait[str]:
    """From `opening`, unless that is already `opened`, to its partner. Brackets and markers in strings mean nothing.

    If `forgiving`, the last brace may be missing between an inner object and a tag.
    """
    yield from source.run()
    if not opened and not (yield from source.accept(opening)):
        raise MalformedError
    pieces, depth = [opening], 1
    while depth:
        marker = yield from source.pass_on(pieces.append, *"{}[]()<`", *quotes)
        if forgiving and marker == "<" and depth == 1 and (text := "".join(pieces).rstrip()).endswith("}"):
            return text + "}"
        if marker is None or marker in ("<", "`"):
            raise MalformedError
        yield from source.accept(marker)
        pieces.append(marker)
        if marker in quotes:
            pieces.append((yield from _rest_of_string(source, marker)))
        else:
            depth += 1 if marker in "{[(" else -1
    return "".join(pieces)


def _rest_of_string(source: Source, quote: str) -> Wait[str]:
    pieces: list[str] = []
    escapes = () if quote == GEMMA_QUOTE else ("\\",)
    while marker := (yield from source.pass_on(pieces.append, quote, *escapes)):
        yield from source.accept(marker)
        pieces.append(marker)
        if marker == quote:
            return "".join(pieces)
        pieces.append((yield from source.character()))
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
    """`text` is keyword arguments in parentheses."""
    call = _python(f"f{text}")
    if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
        raise MalformedError
    return {str(each.arg): _literal(each.value) for each in call.keywords}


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
        return _checked(ast.literal_eval(_JsonConstants().visit(node)))
    except (ValueError, TypeError, RecursionError):
        raise MalformedError from None


def _checked(value: object) -> Any:
    """As a client will read it. Raises ValueError for what JSON in UTF-8 cannot hold: NaN, or half a character."""
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
