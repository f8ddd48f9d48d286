"""A call that the model began and dropped. Its open value takes in whatever follows, which may be the real call."""

import re
from collections.abc import Sequence

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import ToolFormat, has_tags
from stoker.chat.parsing.calls import CallReader
from stoker.chat.parsing.source import MalformedError, Source


class Drafts:
    def __init__(self, form: ToolFormat, tools: Sequence[Tool]) -> None:
        self._form, self._tools = form, tools

    def later_calls(self, text: str) -> list[int]:
        """Where markers open a call, after the one with which `text` begins."""
        runs = re.finditer(rf"(?:(?:{'|'.join(map(re.escape, self._form.openers))})\s*)+", text)
        first = len(text) - len(text.lstrip())
        return [each.start() for each in runs if each.start() > first]

    def swallows(self, text: str, end: str = "") -> bool:
        """Whether what read as one call is a draft and a later call. `end` closes the reasoning that it began in."""
        if not (starts := self.later_calls(text)):
            return False
        if end and end in text[: starts[-1]]:
            return True
        return has_tags(self._form.call) and self._is_call(text[starts[-1] :])

    def _is_call(self, text: str) -> bool:
        source = Source()
        source.feed(text)
        source.ended = True
        try:
            next(CallReader(source, self._form, self._tools).read([], [], bare=False), None)
        except MalformedError:
            return False
        return True
