"""One choice's way through a grammar."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stoker.engine.grammar.compiler import explain
from stoker.engine.grammar.masks import Mask, only

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    """The tokens of `lead`, then the grammar. `length` counts the tokens taken."""

    def __init__(self, start: "LLMatcher", lead: Sequence[int], vocab_size: int) -> None:
        self._matcher, self._lead, self._vocab_size = start.deep_copy(), lead, vocab_size
        self.length = 0

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self.length >= len(self._lead) and self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def error(self) -> str | None:
        return explain(self._matcher.get_error()) if self._matcher.is_error() else None

    def allowed(self) -> Mask:
        if self.length < len(self._lead):
            return only([self._lead[self.length]], self._vocab_size)
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.int32, -(-self._vocab_size // 32))
        # A matcher that has failed allows an EOS, which would pass an invalid answer off as finished.
        return np.zeros_like(mask) if self._matcher.is_error() else mask

    def accepts(self, token: int) -> bool:
        if self.length < len(self._lead):
            return token == self._lead[self.length]
        return self._matcher.validate_tokens([token]) == 1

    def push(self, token: int) -> None:
        if self.length >= len(self._lead):
            self._matcher.consume_token(token)
        self.length += 1

    def roll_back(self, length: int) -> None:
        """Not over an EOS, which llguidance miscounts."""
        if count := max(self.length, len(self._lead)) - max(length, len(self._lead)):
            self._matcher.rollback(count)
        self.length = length
