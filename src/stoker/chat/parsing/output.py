"""What has been settled of a reply, and is yet to be given out."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from stoker.chat.parsing.preview import Preview
from stoker.engine.request import ToolCall

_SPACE = " \t\r\n"


class Parsed(NamedTuple):
    """`partial` is a long call that is still being written, with only the newest piece of its arguments."""

    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]
    partial: ToolCall | None = None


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
    def __init__(self, padding: str, parallel_calls: bool, names: Collection[str]) -> None:
        self.thoughts, self.text = _Outlet("\n"), _Outlet(padding)
        self.call_count = 0
        self._parallel_calls, self._names = parallel_calls, names
        self._calls: list[ToolCall] = []
        self._added: set[str] = set()
        self._preview = Preview(())

    @property
    def previewing(self) -> bool:
        return self._preview.shown

    def preview(self) -> Preview:
        """For a call that begins now. It shows nothing if another has been shown and not yet added."""
        if self.previewing or not self._wants_calls:
            return Preview(())
        self._preview = Preview(self._names)
        return self._preview

    def add_calls(self, calls: Iterable[ToolCall]) -> None:
        """Those that were added before are passed over."""
        for call in calls:
            if self._wants_calls and call.id not in self._added:
                self._added.add(call.id)
                self._calls.append(self._preview.confirm(call))
                self._preview, self.call_count = Preview(()), self.call_count + 1

    def drop_preview(self) -> None:
        """Its call has proved to be text."""
        self._preview = Preview(())

    def take(self) -> Parsed:
        calls, self._calls = tuple(self._calls), []
        return Parsed(self.thoughts.take(), self.text.take(), calls, self._preview.take())

    @property
    def _wants_calls(self) -> bool:
        return self._parallel_calls or not self.call_count
