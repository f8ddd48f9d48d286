"""Builds a grammar in llguidance's Lark dialect, a rule at a time."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Methods return expressions. `special_ids` are by text: a grammar's plain text never matches those tokens."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._special = re.compile("|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or "(?!)")
        self._names: dict[str, str] = {}

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(f"({body})", f"T{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in options))

    def literal(self, text: str) -> str:
        pieces: list[str] = []
        at = 0
        for match in self._special.finditer(text):
            pieces += quoted(text[at : match.start()]), f"<[{self._special_ids[match[0]]}]>"
            at = match.end()
        return " ".join(each for each in (*pieces, quoted(text[at:])) if each != '""')

    def text_then(self, text: str, literal: str) -> str:
        """The lexer never backs up, so free text and the plain start of what ends it must be one terminal."""
        special = self._special.search(literal)
        at = special.start() if special else len(literal)
        return self.terminal(f"({text}) {quoted(literal[:at])}") + " " + self.literal(literal[at:])

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in order, each with whether it is required."""
        first = later = '""'
        for member, required in reversed(members):
            first = self.either([f"{member} {later}", *(() if required else (first,))])
            later = self.either([f"{self.literal(separator)} {member} {later}", *(() if required else (later,))])
        return first


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(markers: Iterable[str]) -> str:
    return " & ".join([ANY_TEXT, *(f"~({ANY_TEXT} {quoted(each)} {ANY_TEXT})" for each in markers)])


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern)}/"
