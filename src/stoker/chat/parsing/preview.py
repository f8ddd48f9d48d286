"""The JSON text of a call's arguments, made while the model is still writing them.

A preview decides nothing. It stops wherever the finished call might come out otherwise, and the rest then comes with
that call. It never has the last brace, so a client cannot take it for whole arguments.
"""

import re
from collections.abc import Callable, Collection, Set
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from stoker.chat.formats.pattern import Slot
from stoker.chat.formats.writing import to_json
from stoker.chat.parsing.notations import ARGUMENT_KEYS, NOTATIONS, Notation, from_json, from_loose_json
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.engine.request import ToolCall

# Characters of arguments. A shorter call comes whole, so that one which proves malformed can still be given as text.
HELD = 128
_SPELLING = 32  # characters of a bare value that show it to be no number, constant, list or object
_NOT_TEXT = re.compile(r"\s*(?:[\[{(]|(?:[-+.\deE]*|true|false|null|True|False|None)\s*\Z)")
_WORD = re.compile(r"""[^{}\[\]()<=,:"']*""")
_DIGITS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")


def is_text(start: str, types: Set[str]) -> bool:
    """Whether a bare value that begins so is a string, whatever follows."""
    if types == {"string"}:
        return True
    may_be = not types or "string" in types
    return may_be and len(start) >= _SPELLING and not _NOT_TEXT.match(start[:_SPELLING])


class Preview:
    """Of one call. It shows nothing unless that is of a tool in `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._call = names, ToolCall("", "")
        self._pieces: list[str] = []
        self._size = self._taken = 0
        self._stopped = False

    @property
    def shown(self) -> bool:
        return self._size >= HELD

    def take(self) -> ToolCall | None:
        """The call, with what has been added to its arguments."""
        if not self.shown or self._taken == len(self._pieces):
            return None
        piece, self._taken = "".join(self._pieces[self._taken :]), len(self._pieces)
        return replace(self._call, arguments=piece)

    def confirm(self, call: ToolCall) -> ToolCall:
        """The finished `call`, under the preview's id if it goes on from what was shown."""
        if self.shown and call.name == self._call.name:
            start = "".join(self._pieces)
            if call.arguments.startswith(start):
                return replace(call, id=self._call.id)
            with suppress(MalformedError):  # A key came twice. To a client too, the later value counts.
                if to_json(from_json(start + "}")) == call.arguments:
                    return replace(self._call, arguments=start + "}")
        return call

    def begin(self, name: str) -> None:
        self._call = replace(self._call, name=name)
        self._stopped = name not in self._names

    def stop(self) -> None:
        self._stopped = True

    def add(self, piece: str) -> None:
        if piece and not self._stopped:
            self._pieces.append(piece)
            self._size += len(piece)

    def follower(self, slot: Slot) -> Callable[[str], None]:
        """What takes the text of bracketed arguments, or of a whole call in an object."""
        source = Source()
        steps = self._follow(source, slot)

        def follow(text: str) -> None:
            if text and not self._stopped:
                source.feed(text)
                next(steps, None)

        return follow

    def _follow(self, source: Source, slot: Slot) -> Wait[None]:
        with suppress(MalformedError):
            yield from source.character()
            if slot is Slot.OBJECT:
                head = from_loose_json("{" + (yield from source.until("{")) + "0}")
                if not isinstance(name := head.get("name"), str) or [*head][-1] not in ARGUMENT_KEYS:
                    raise MalformedError
                self.begin(name)
                yield from source.character()
            yield from self._members(source, NOTATIONS[slot])
        self.stop()

    def _members(self, source: Source, notation: Notation) -> Wait[None]:
        """What follows a value is held until the next token, since that may drop a comma or join two strings."""
        held, depth, after_value = "{", 1, False
        while True:
            yield from source.run()
            token = yield from source.accept(*"{}[],:=)", *notation.quotes)
            if token in ("}", "]", ")"):
                self.add(held.removesuffix(", "))
                held, depth, after_value = token, depth - 1, True
                if not depth:
                    return
            elif token in (",", ":", "="):
                held, after_value = held + (", " if token == "," else ": "), False
            elif after_value:
                return
            elif token in ("{", "["):
                self.add(held)
                held, depth = token, depth + 1
            elif token:
                self.add(held + '"')
                yield from self._string(source, token, notation)
                held, after_value = '"', True
            else:
                word = (yield from source.run(_WORD)).strip()
                if not (word and (end := (yield from source.peek(*",}])", notation.after_key)))):
                    return
                self.add(held + to_json(word if end == notation.after_key else notation.scalar(word)))
                held, after_value = "", True

    def _string(self, source: Source, quote: str, notation: Notation) -> Wait[None]:
        def add(text: str) -> None:
            self.add(to_json(text)[1:-1])

        while (yield from source.pass_on(add, quote, *notation.escapes(quote))) == "\\":
            escape = yield from _characters(source, 2)
            escape += yield from _characters(source, _DIGITS.get(escape[1], 0))
            if _HIGH_SURROGATE.match(escape):
                escape += yield from _characters(source, 6)
            if escape[1] in "01234567":  # of no fixed length
                raise MalformedError
            add(_unescaped(escape, notation))
        yield from source.accept(quote)


class BareMember:
    """Previews an argument whose value stands bare between two `pad`s."""

    def __init__(self, preview: Preview, lead: str, types: Set[str], pad: str) -> None:
        self._preview, self._lead, self._types, self._pad = preview, lead, types, pad
        self._held, self._sent = "", 0
        self._is_text: bool | None = None

    def add(self, text: str) -> None:
        if self._is_text is False:
            return
        self._held += text
        if self._is_text is None:
            if len(self._held) < _SPELLING + 2 * len(self._pad):
                return
            self._held = self._held.removeprefix(self._pad)
            self._is_text = is_text(self._held, self._types)
            if not self._is_text:
                return
            self._preview.add(self._lead + '"')
        ready = self._held.removesuffix(self._pad)
        self._held, self._sent = self._held[len(ready) :], self._sent + len(ready)
        self._preview.add(to_json(ready)[1:-1])

    def end(self, value: object) -> None:
        if self._is_text and isinstance(value, str):
            self._preview.add(to_json(value[self._sent :])[1:])
        else:
            self._preview.add(self._lead + to_json(value))


def _characters(source: Source, count: int) -> Wait[str]:
    text = ""
    for _ in range(count):
        text += yield from source.character()
    return text


@lru_cache(256)
def _unescaped(escape: str, notation: Notation) -> str:
    return str(notation.scalar(f'"{escape}"'))
