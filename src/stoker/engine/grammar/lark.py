"""Builds a grammar in llguidance's Lark dialect, a rule at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count, islice
from typing import NamedTuple

ANY_TEXT = "/(?s:.*)/"

_BITS = 64  # in a rule's parameter
_EARLY_BITS = 4  # to count the free members that come before a required one
_LARGEST_GRAMMAR = 2**24  # characters
_LARGEST_COUNT = 2**16
_WIDEST = 200  # a rule may have only so many alternatives


class Members(NamedTuple):
    """Expressions for an object's properties or a call's arguments. The `free` ones have no fixed name.

    A model that has not seen the schema would invent names for ever, and never reach the required ones. So free members
    wait for those, except for the first few if the schema has `invited` them.
    """

    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    free: Sequence[str] = ()
    least: int = 0
    most: int | None = None
    invited: bool = False


class Lark:
    """Methods return expressions. `special_ids` are by text: a grammar's plain text never matches those tokens."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._special = re.compile("|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or "(?!)")
        self._names: dict[str, str] = {}
        self._defined: list[str] = []
        self._declared = count()
        self._size = 0

    def finish(self, start: str) -> str:
        named = (f"{name}: {body}" for body, name in self._names.items())
        return "\n".join([f"start: {start}", *named, *self._defined])

    def declare(self) -> str:
        """A name for a rule that may refer to itself."""
        return f"d{next(self._declared)}"

    def define(self, name: str, body: str) -> None:
        self._grow(body)
        self._defined.append(f"{name}: {body}")

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A rule that is left half written would spoil the whole grammar."""
        names, defined, size = len(self._names), len(self._defined), self._size
        try:
            yield
        except Exception:
            self._names = dict(islice(self._names.items(), names))
            del self._defined[defined:]
            self._size = size
            raise

    def has(self, body: str) -> bool:
        return body in self._names

    def rule(self, body: str) -> str:
        return self._name(body, "r")

    def terminal(self, body: str) -> str:
        return self._name(f"({body})", "T")

    def either(self, options: Iterable[str]) -> str:
        names = list(dict.fromkeys(option or '""' for option in options))
        while len(names) > _WIDEST:
            names = [self.either(names[at : at + _WIDEST]) for at in range(0, len(names), _WIDEST)]
        return self.rule(" | ".join(names))

    def literal(self, text: str) -> str:
        pieces: list[str] = []
        at = 0
        for match in self._special.finditer(text):
            pieces += quoted(text[at : match.start()]), f"<[{self._special_ids[match[0]]}]>"
            at = match.end()
        return " ".join(each for each in (*pieces, quoted(text[at:])) if each != '""')

    def after_json(self, text: str) -> str:
        """llguidance panics if only a special token can follow a number that it has not seen to be whole."""
        return '" "? ' * bool(self._special.match(text)) + self.literal(text)

    def text_then(self, text: str, literal: str) -> str:
        """The lexer never backs up, so free text and the plain start of what ends it must be one terminal."""
        special = self._special.search(literal)
        at = special.start() if special else len(literal)
        return self.terminal(f"({text}) {quoted(literal[:at])}") + " " + self.literal(literal[at:])

    def around(self, before: str, text: str, after: str) -> str:
        """As `text_then`, with the plain end of `before` in the terminal too."""
        at = max((match.end() for match in self._special.finditer(before)), default=0)
        return self.literal(before[:at]) + " " + self.text_then(f"{quoted(before[at:])} ({text})", after)

    def members(self, members: Members, separator: str, closing: str) -> str | None:
        """The members in any order, and then `closing`. None if their number cannot be within its bounds.

        The rules have a parameter, whose low bits count the members that are not required. Each other bit says that
        one member has been written.
        """
        required, optional, free, least, most, invited = members
        least, most = max(0, least - len(required)), None if most is None else most - len(required)
        if (most is not None and most < least) or (least > len(optional) and not free):
            return None
        if most == 0:
            optional, free = (), ()
        most = most if most and most < _LARGEST_COUNT else None
        least = min(least, _LARGEST_COUNT)
        if not (required or optional or least or most):
            return f"({(item := self.either(free))} ({separator} {item})*)? {closing}" if free else closing

        width = max(least, most or 0).bit_length()
        first, later, counted = (self.declare() for _ in range(3))
        room = [f"lt([0:{width}], {most})"] if most else []
        after = counted if width else later
        bits = _BITS - _EARLY_BITS * bool(invited and free and required)
        steps: list[tuple[str, list[str]]] = []
        if width + len(required) <= bits:
            end = width + len(required)
            whole = [f"is_ones([{width}:{end}])"] if required else []
            for bit, each in enumerate(required, width):
                steps.append((f"{each} {later}::set_bit({bit})", [f"bit_clear({bit})"]))
        else:  # too many for a bit each, so they are counted, and come in order
            end = width + len(required).bit_length()
            whole = [f"eq([{width}:{end}], {len(required)})"]
            for index, each in enumerate(required):
                steps.append((f"{each} {later}::incr([{width}:{end}])", [f"eq([{width}:{end}], {index})"]))
        for bit, each in zip(range(end, bits), optional, strict=False):
            steps.append((f"{each} {after}::set_bit({bit})", [f"bit_clear({bit})", *room]))
        if unmarked := optional[bits - end :]:
            steps.append((f"{self.either(unmarked)} {after}::_", room))
        if bits < _BITS:
            early = f"[{bits}:{_BITS}]"
            steps.append(
                (f"{self.either(free)} {after}::incr({early})", [f"or({whole[0]}, not(is_ones({early})))", *room])
            )
        elif free:
            steps.append((f"{self.either(free)} {after}::_", whole + room))
        last = _when(closing or '""', whole + ([f"ge([0:{width}], {least})"] if least else []))
        steps.reverse()  # llguidance panics if it comes upon `counted` while it is compiling `later`
        for name, lead in ((first, ""), (later, separator)):
            self.define(f"{name}::_", "\n | ".join([last, *(_when(f"{lead} {step}", ifs) for step, ifs in steps)]))
        if width:  # llguidance would inline a rule with one alternative, and lose its parameter
            full = f"is_ones([0:{width}])"
            self.define(f"{counted}::_", f"{later}::incr([0:{width}]) %if not({full})\n | {later}::_ %if {full}")
        return f"{first}::0x0"

    def _name(self, body: str, prefix: str) -> str:
        if body not in self._names:
            self._grow(body)
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")

    def _grow(self, body: str) -> None:
        self._size += len(body)
        if self._size > _LARGEST_GRAMMAR:
            raise ValueError(f"its grammar has more than {_LARGEST_GRAMMAR} characters")


def _when(expression: str, conditions: Sequence[str]) -> str:
    return f"{expression} %if {reduce('and({}, {})'.format, conditions)}" if conditions else expression


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(markers: Iterable[str]) -> str:
    return " & ".join([ANY_TEXT, *(f"~({ANY_TEXT} {quoted(each)} {ANY_TEXT})" for each in markers)])


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern)}/"
