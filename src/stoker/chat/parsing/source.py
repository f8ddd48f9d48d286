"""Text that arrives in pieces, read by generators that pause when they need more.

Nothing is decided until the text settles it, so the way it was cut cannot matter. Nothing is read twice.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]
_SPACE = re.compile(r"\s*")
_REREADINGS, _FREE_CHARACTERS = 8, 4096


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
