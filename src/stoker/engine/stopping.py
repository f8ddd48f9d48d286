"""Stop strings, found as text arrives."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ends it, if any."""
        if not self._stops:
            return text, None
        text, self._held = self._held + text, ""
        found = [(text.index(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found:
            start, _, stop = min(found)
            return text[:start], stop
        start = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
