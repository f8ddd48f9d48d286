"""Whether an answer, as far as it has come, is inside Markdown code, where a call is only an example."""

import re

# Models also open a fence at the end of a line of prose.
_FENCE = re.compile(r"\s*+(~{3,}+).*|[^`]*+(?:``?[^`]++)*+(`{3,}+)[^`]*")
_TICKS = re.compile("`+")


class CodeTracker:
    def __init__(self) -> None:
        self._fence = ""
        self._line: list[str] = []
        self._in_span = False

    @property
    def inside(self) -> bool:
        return bool(self._fence) or self._in_span

    def add(self, text: str) -> None:
        for index, piece in enumerate(text.split("\n")):
            if index:
                self._end_line()
            if piece:
                goes_on = piece[0] == "`" and bool(self._line) and self._line[-1][-1] == "`"
                self._in_span ^= (len(_TICKS.findall(piece)) - goes_on) % 2 == 1
                self._line.append(piece)

    def _end_line(self) -> None:
        line = "".join(self._line)
        self._line, self._in_span = [], False
        if self._fence:
            self._fence = "" if line.rstrip().endswith(self._fence) else self._fence
        elif match := _FENCE.fullmatch(line):
            self._fence = match[1] or match[2]
