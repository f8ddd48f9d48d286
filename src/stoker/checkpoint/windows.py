"""Tokenising a long text a window at a time. The library takes a few hundred bytes for each character at once."""

import threading
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import tokenizers

from stoker.errors import RequestError

WINDOW = 1 << 17  # characters
_WIDEST_WINDOW = 4 * WINDOW
_OVERLAP = 2048

working = threading.Semaphore(2)
"""Held while more than a few pages of text are tokenised, so that all routes together take bounded memory."""


class _Window(NamedTuple):
    start: int
    end: int
    ids: "array[int]"
    starts: "array[int]"  # of its tokens, in the whole text

    def tokens_between(self, start: int, end: int) -> slice:
        return slice(bisect_left(self.starts, start), bisect_left(self.starts, end))


def token_runs(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Joined, they are the text's tokens, without special ones.

    Tokens near a window's edge may be wrong, so windows overlap, and meet in a stretch where both have the same.
    """
    window, first = _window(backend, text, 0, WINDOW), 0
    while window.end < len(text):
        # Starting at a token keeps the phase of a run of like characters.
        lead = window.starts[window.tokens_between(window.end - _OVERLAP, window.end)][:1]
        following = _window(backend, text, min(lead, default=window.end - _OVERLAP), WINDOW)
        stretch = window.end - _OVERLAP * 3 // 4, window.end - _OVERLAP // 4
        ours, theirs = window.tokens_between(*stretch), following.tokens_between(*stretch)
        starts = window.starts[ours]
        if starts and starts == following.starts[theirs] and window.ids[ours] == following.ids[theirs]:
            yield window.ids[first : ours.start].tolist()
            window, first = following, theirs.start
        elif (size := 2 * (window.end - window.start)) <= _WIDEST_WINDOW:
            window = _window(backend, text, window.start, size)
        else:
            raise RequestError(f"the text is too long without a break between words, at character {window.end}")
    yield window.ids[first:].tolist()


def _window(backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> _Window:
    with working:
        (encoding,) = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
        # Not as lists, nor by `offsets`: Python seldom gives back the memory of so many small objects.
        spans: Iterator[Any] = map(encoding.token_to_chars, range(len(encoding)))  # None is for special tokens
        starts = array("q", (start + each for each, _ in spans))
        return _Window(start, start + size, array("q", encoding.ids), starts)
