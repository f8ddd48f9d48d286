"""What has been settled of a reply, and is yet to be given out."""

from collections.abc import Iterable
from typing import NamedTuple

from stoker.engine.request import ToolCall

_SPACE = " \t\r\n"


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class _Outlet:
    """Text on its way out. Whitespace at its end is held, in case it only parts the text from a marker."""

    def __init__(self, padding: str) -> None:
        self.blank = True  # nothing but whitespace since the start, or since a call
        self._padding = padding
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        self.blank = self.blank and not text.strip(_SPACE)
        if kept := "" if self.blank else text.rstrip(self._padding):
            self.release()
            self._ready.append(kept)
        self._held.append(text[len(kept) :])

    def release(self) -> None:
        self._ready += self._held
        self._held = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class Output:
    def __init__(self, padding: str, parallel_calls: bool) -> None:
        self.thoughts, self.text = _Outlet("\n"), _Outlet(padding)
        self.call_count = 0
        self._parallel_calls = parallel_calls
        self._calls: list[ToolCall] = []

    def add_calls(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            if self._parallel_calls or not self.call_count:
                self._calls.append(call)
                self.call_count += 1

    def take(self) -> Parsed:
        calls, self._calls = tuple(self._calls), []
        return Parsed(self.thoughts.take(), self.text.take(), calls)
