"""Tokens to text, one at a time."""

import codecs
from collections.abc import Callable


class TextStream:
    """Holds back a character's bytes until it is whole. Invalid bytes become U+FFFD."""

    def __init__(self, token_bytes: Callable[[int], bytes], *, strip_space: bool) -> None:
        self._token_bytes = token_bytes
        self._strip_space = strip_space
        self._held = b""

    def push(self, token_id: int) -> str:
        data = self._held + self._token_bytes(token_id)
        if self._strip_space and data:
            data = data.removeprefix(b" ")
            self._strip_space = False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
