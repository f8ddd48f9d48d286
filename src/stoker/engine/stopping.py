"""Stop strings, found as text arrives, and replies that have fallen into a loop."""

from collections.abc import Sequence
from typing import AnyStr

_LONGEST_LOOP = 512
_LOOP_REPEATS, _LOOP_TOKENS = 4, 192
_LOOP_INTERVAL = 16


class StopStrings:
    """Holds back only text that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._unshown: set[int] = set()  # places in the held text

    def push(self, text: str, unshown: str = "") -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ends it, if any.

        `unshown` is a special token's text after `text`: it can match, but is never given out.
        """
        if not self._stops:
            return text, None
        text, self._held = self._held + text + unshown, ""
        if unshown:
            self._unshown.update(range(len(text) - len(unshown), len(text)))
        found = [(text.index(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found:
            start, _, stop = min(found)
            return self._shown(text[:start]), stop
        start = min(partial_start(text, stop) for stop in self._stops)
        self._held = text[start:]
        return self._shown(text[:start]), None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        """`text` is leaving the start of the held text."""
        if not (unshown := self._unshown):
            return text
        self._unshown = {at - len(text) for at in unshown if at >= len(text)}
        return "".join(character for at, character in enumerate(text) if at not in unshown)


def has_looped(tokens: Sequence[int], generated: int) -> bool:
    """Whether the reply ends in one passage, said over and over. It looks only once in a while."""
    if generated < _LOOP_TOKENS or generated % _LOOP_INTERVAL:
        return False
    text = "".join(map(chr, tokens[-min(generated, _LOOP_REPEATS * _LONGEST_LOOP) :]))
    ending, end = text[-_LOOP_INTERVAL:], len(text)
    while (end := text.rfind(ending, 0, end - 1) + len(ending)) >= len(ending):
        period = len(text) - end
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if span > len(text):
            break
        if text[-span:-period] == text[period - span :]:
            return True
    return False


def partial_start(text: AnyStr, stop: AnyStr) -> int:
    """Where the longest end of `text` that could be the start of `stop` begins."""
    start = text.find(stop[:1], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[:1], start + 1)
    return len(text) if start < 0 else start
