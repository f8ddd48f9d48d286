"""A schema's `pattern` as a regular expression for the whole of a string, bare or with JSON's escapes.

llguidance's own translation has no `\\uXXXX` under a pattern, and refuses look-around. Here what an automaton cannot
hold is left out, so the result matches at least what the pattern does.
"""

import re
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from stoker.engine.grammar.schema_validator import matches

_HEX = "[0-9a-fA-F]"
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}})|{_PAIR}"
JSON_CHARACTER = rf'(?:[^"\\\x00-\x1F]|\\["\\\x2Fbfnrt]|{_ESCAPE})'

_LONGEST = 10_000  # characters of a pattern, each of which may become hundreds
_SHORT = {'"': '"', "\\": r"\\", "/": r"\x2F", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_PLAIN = frozenset(string.ascii_letters + string.digits + "_ ")
_OFTEN_ESCAPED = "\"\\<>&'\x7f"
_SPACES = "\xa0\u1680\u2000\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"  # where `\s` and `.` begin and end
_PROPERTY = re.compile(r"\\[pP](?:\{[\w=]+\}|\w)")
_CODE = re.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}|\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})")
_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-z-]+\))|(?P<look>\(\?<?[=!])|(?P<open>\((?:\?(?:[a-z-]*:|>|P?<\w+>))?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<start>\^|\\A)|(?P<end>\$|\\[zZ])|(?P<boundary>\\[bB])|(?P<again>\\[1-9]\d*|\\k<\w+>)"
    r"|(?P<times>[*+?]|\{\d+(?:,\d*)?\})[?+]?"
    rf"|(?P<atom>\[(?:\\.|[^\]\\])*+\]|{_PROPERTY.pattern}|{_CODE.pattern}|\\c\w|\\.|.)",
    re.DOTALL,
)


class _Item(NamedTuple):
    """`kind` is "start", "end", "group" or "text"."""

    kind: str
    text: str = ""
    options: Sequence[Sequence["_Item"]] = ()


def is_regular(pattern: str) -> bool:
    """Whether `translate` leaves nothing out."""
    left_out = ("look", "again", "boundary", "flags")
    return len(pattern) <= _LONGEST and not any(each.lastgroup in left_out for each in _TOKEN.finditer(pattern))


@lru_cache(16)
def translate(pattern: str, *, escaped: bool) -> str:
    anything = f"{JSON_CHARACTER}*" if escaped else "(?s:.*)"
    if len(pattern) > _LONGEST:
        return anything
    tokens = list(_TOKEN.finditer(pattern))
    flags = {flag for each in tokens if re.fullmatch(r"\(\?[a-z-]+[:)]", each[0]) for flag in each[0][2:-1]}
    if flags - {"i", "s", "u"}:
        return anything
    prefix = f"(?{''.join(sorted(flags))})" if flags else ""

    def parse(rest: Iterator[re.Match[str]]) -> list[list[_Item]]:
        options: list[list[_Item]] = [[]]
        for token in rest:
            items = options[-1]
            match token.lastgroup:
                case "close":
                    break
                case "bar":
                    options.append([])
                case "open":
                    items.append(_Item("group", options=parse(rest)))
                case "look":
                    parse(rest)
                case "start" | "end" as kind:
                    items.append(_Item(kind))
                case "again":
                    items.append(_Item("text", anything))
                case "times" if items:
                    items[-1] = _Item("text", f"(?:{join([items[-1:]], False, False)}){token['times']}")
                case "atom":
                    items.append(_Item("text", _atom(prefix, token[0], escaped)))
        return options

    def join(options: Sequence[Sequence[_Item]], open_start: bool, open_end: bool) -> str:
        """A pattern is searched for, so any text may stand at an end that has no anchor."""
        written = []
        for items in options:
            before = open_start and not (items and items[0].kind in ("start", "group"))
            after = open_end and not (items and items[-1].kind in ("end", "group"))
            parts = [
                join(item.options, open_start and at == 0, open_end and at == len(items) - 1)
                if item.kind == "group"
                else item.text
                for at, item in enumerate(items)
            ]
            written.append(anything * before + "".join(parts) + anything * after)
        return f"(?:{'|'.join(written)})"

    return join(parse(iter(tokens)), True, True)


def literal(text: str) -> str:
    """What JSON may hold between its quotes for this text."""
    return "".join(each if each in _PLAIN else _character(each) for each in text)


@lru_cache(4096)
def _character(character: str) -> str:
    code = ord(character)
    options = [] if code < 32 or character in '"\\' else [rf"\x{{{code:X}}}"]
    if character in _SHORT:
        options.append(rf"\\{_SHORT[character]}")
    if not 32 <= code < 127 or character in _OFTEN_ESCAPED:
        options.append("".join(rf"\\u(?i:{unit})" for unit in character.encode("utf-16-be").hex(" ", 2).split()))
    return f"(?:{'|'.join(options)})" if len(options) > 1 else options[0]


@lru_cache(4096)
def _atom(flags: str, atom: str, escaped: bool) -> str:
    """The validator is asked which characters match, at each point where that may change, so the two agree."""
    if atom in _PLAIN and not flags:
        return atom
    check = partial(matches, f"{flags}^(?:{atom})$")
    named = [*map(ord, atom + atom.swapcase() + _SPACES), *(int("".join(each), 16) for each in _CODE.findall(atom))]
    edges = sorted({*range(129), 0xD800, 0xE000, 0x110000, *named, *(each + 1 for each in named)})
    properties = "".join(_PROPERTY.findall(atom))
    negated = bool(properties) and atom.startswith("[^")
    ranges: list[tuple[int, int]] = []
    for low, high in pairwise(edges):
        if not 0xD800 <= low < 0xE000 and low < 0x110000 and ((negated and low > 127) or check(chr(low))):
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low - 1 else low, high - 1))
    return _one_of(ranges, "" if negated else properties, escaped)


def _one_of(ranges: Sequence[tuple[int, int]], properties: str, escaped: bool) -> str:
    """One character in `ranges`, or beyond ASCII with one of the Unicode `properties`."""
    listed = "".join(rf"\x{{{low:X}}}-\x{{{high:X}}}" for low, high in ranges)
    listed += rf"[{properties}&&[^\x00-\x7F]]" if properties else ""
    if not listed:
        return r"[^\s\S]"
    if not escaped:
        return f"[{listed}]"
    options = [rf'[{listed}&&[^"\\\x00-\x1F]]']
    for low, high in [*ranges, *([(128, 0xD7FF), (0xE000, 0x10FFFF)] if properties else [])]:
        for character in map(chr, range(low, min(high, 127) + 1)):
            if character in _SHORT:
                options.append(rf"\\{_SHORT[character]}")
            if character in _OFTEN_ESCAPED:
                options.append(_escapes(ord(character), ord(character)))
        for first, last in ((0, 31), (128, 0xFFFF)):
            if max(low, first) <= min(high, last):
                options.append(_escapes(max(low, first), min(high, last)))
        if high > 0xFFFF:
            lead, trail = divmod(high - 0x10000, 0x400)
            options.append(_escapes(*[0xD800 + lead] * 2) + _escapes(*[0xDC00 + trail] * 2) if low == high else _PAIR)
    return f"(?:{'|'.join(dict.fromkeys(options))})"


def _escapes(low: int, high: int) -> str:
    return rf"\\u{_digits(low, high, 4)}"


def _digits(low: int, high: int, count: int) -> str:
    """Numbers of `count` hexadecimal digits, from `low` to `high`."""
    if not count:
        return ""
    size = 16 ** (count - 1)
    leads: dict[str, str] = {}
    for digit in range(low // size, high // size + 1):
        first, last = max(low - digit * size, 0), min(high - digit * size, size - 1)
        rest = _HEX * (count - 1) if last - first == size - 1 else _digits(first, last, count - 1)
        leads[rest] = f"{leads.get(rest, '')}{digit:x}{digit:X}"
    return f"(?:{'|'.join(f'[{digits}]{rest}' for rest, digits in leads.items())})"
