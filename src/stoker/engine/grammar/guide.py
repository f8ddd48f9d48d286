"""Where a reply is, in its reasoning or its answer, and which tokens may come next."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoker.engine.grammar.compiler import Rules, explain
from stoker.engine.grammar.markers import Markers
from stoker.engine.grammar.masks import Mask, including, only
from stoker.engine.stopping import partial_start

if TYPE_CHECKING:
    from llguidance import LLMatcher


_GAP_TOKENS = 2  # newlines allowed between reasoning and a constrained answer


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


class Phase(Enum):
    OPENING = auto()  # it may yet turn out to be reasoning or an answer
    THINKING = auto()
    GAP = auto()  # the whitespace after reasoning
    ANSWER = auto()


class Place(NamedTuple):
    """`tokens` counts those of this phase. `held` is the part of a marker seen so far."""

    phase: Phase
    tokens: int = 0
    held: bytes = b""
    reasoning_tokens: int = 0


class Guide:
    def __init__(self, rules: Rules, thinking_budget: int | None) -> None:
        markers = self._markers = rules.markers
        self._budget = thinking_budget
        lead = markers.answer if markers else ()
        self.matcher = Matcher(rules.matcher, lead, rules.vocab_size) if rules.matcher else None
        self.place = Place(Phase.ANSWER)
        if markers and (markers.inside or markers.start):
            self.place = Place(Phase.THINKING if markers.inside else Phase.OPENING)
        self._saved: tuple[Place, int] | None = None

    @property
    def complete(self) -> bool:
        return self.matcher is not None and self.matcher.length > 0 and self.matcher.complete

    def allowed(self) -> Mask | None:
        place, markers, matcher = self.place, self._markers, self.matcher
        if place.phase is Phase.THINKING:
            assert markers
            if self._budget is not None and place.tokens >= self._budget:
                return only([markers.closing[(place.tokens - self._budget) % len(markers.closing)]], markers.vocab_size)
            return markers.free.get(place.held)
        if not matcher:
            return None
        if place.phase is Phase.ANSWER:
            return matcher.allowed()
        assert markers
        if place.phase is Phase.GAP:
            return including(matcher.allowed(), markers.newlines if self._has_gap(markers) else ())
        opening = [markers.opening[place.held]] if place.held in markers.opening else []
        if matcher.length < place.tokens:  # only reasoning can begin like this
            return only(opening, markers.vocab_size)
        return including(matcher.allowed(), opening)

    def push(self, token: int) -> None:
        """`token` must be allowed."""
        if self.place.phase is Phase.ANSWER:
            if self.matcher:
                self.matcher.push(token)
            return
        assert self._markers
        step = {Phase.OPENING: self._open, Phase.THINKING: self._think, Phase.GAP: self._skip}[self.place.phase]
        self.place = step(self._markers, token)

    def try_push(self, token: int) -> bool:
        """Takes a token until `retract`, unless that could not be undone or would end the reply."""
        if self.place.phase is Phase.OPENING and self.matcher:  # the matcher may be sent back to its start
            return False
        self._saved = self._saved or (self.place, self.matcher.length if self.matcher else 0)
        self.push(token)
        return not self.complete

    def retract(self) -> None:
        if self._saved:
            (self.place, length), self._saved = self._saved, None
            if self.matcher:
                self.matcher.roll_back(length)

    def _open(self, markers: Markers, token: int) -> Place:
        place, matcher = self.place, self.matcher
        held, tokens = place.held + markers.token_bytes(token), place.tokens + 1
        if held.lstrip().startswith(markers.start):
            if matcher:
                matcher.roll_back(0)
            return Place(Phase.THINKING, reasoning_tokens=tokens)
        undecided = markers.start.startswith(held.lstrip())
        if matcher and matcher.length == place.tokens and (not undecided or matcher.accepts(token)):
            matcher.push(token)
        return Place(Phase.OPENING, tokens, held) if undecided else Place(Phase.ANSWER)

    def _think(self, markers: Markers, token: int) -> Place:
        place = self.place
        text, total = place.held + markers.token_bytes(token), place.reasoning_tokens + 1
        _, end, rest = text.partition(markers.end)
        if not end:
            return Place(Phase.THINKING, place.tokens + 1, text[partial_start(text, markers.end) :], total)
        return Place(Phase.ANSWER, 0, rest, total) if rest.strip() else Place(Phase.GAP, reasoning_tokens=total)

    def _skip(self, markers: Markers, token: int) -> Place:
        place, matcher = self.place, self.matcher
        if matcher:
            blank = token in markers.newlines and self._has_gap(markers) and not matcher.accepts(token)
        else:
            blank = markers.token_bytes(token).isspace()
        if blank:
            return place._replace(tokens=place.tokens + 1)
        if matcher:
            matcher.push(token)
        return Place(Phase.ANSWER, reasoning_tokens=place.reasoning_tokens)

    def _has_gap(self, markers: Markers) -> bool:
        return self.place.tokens < _GAP_TOKENS and not markers.answer
