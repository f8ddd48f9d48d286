"""A draft model's own cache, which follows the sequences that it guesses for."""

from dataclasses import dataclass, field

from stoker.backends.runner import Chunk
from stoker.engine.cache.blocks import Cache, Holding
from stoker.engine.cache.prefix_tree import common_length
from stoker.engine.choice import Choice


@dataclass(slots=True)
class _Shadow:
    """`guesses` followed the first `sure` tokens. All but the last of them have been computed."""

    holding: Holding
    sure: int = 0
    guesses: list[int] = field(default_factory=list)


class DraftCache:
    """A sequence that finds no room goes without guesses until another leaves."""

    def __init__(self, cache: Cache, vocab_size: int) -> None:
        self.cache, self._vocab_size = cache, vocab_size
        self.refused: set[Choice] = set()
        self._shadows: dict[Choice, _Shadow] = {}

    def behind(self, choice: Choice) -> int:
        shadow = self._shadows.get(choice)
        return len(choice.tokens) - (shadow.holding.computed if shadow else 0)

    def settle(self, choice: Choice) -> list[bool]:
        """Takes back the guesses that were wrong. Says which were right, up to the first that was not."""
        shadow = self._shadows.get(choice)
        if shadow and shadow.holding.computed >= shadow.sure == len(choice.tokens):
            self.close(choice, reusable=False)  # the main step failed, and a state cannot go back to before the draft
            return []
        if not shadow or not shadow.guesses:
            return []
        outcome = choice.tokens[shadow.sure : shadow.sure + len(shadow.guesses)]
        right, shadow.guesses = common_length(shadow.guesses, outcome), []
        # The sequence's last token stays to be computed, for its logits.
        self.cache.settle(shadow.holding, min(shadow.sure + right, shadow.holding.computed, len(choice.tokens) - 1))
        self.cache.slide(shadow.holding)
        return [True] * right + [False] * (right < len(outcome))

    def catch_up(self, choice: Choice, most: int) -> Chunk | None:
        """The next of the sequence's own tokens."""
        known = choice in self._shadows
        if not known and (opened := self.cache.open(self.cache.match(choice.salt, choice.tokens[:-1]))):
            self._shadows[choice] = _Shadow(opened)
        shadow = self._shadows.get(choice)
        start = shadow.holding.computed if shadow else 0
        tokens = choice.tokens[start : start + most]
        if not shadow or not self.cache.grow(shadow.holding, start + len(tokens)):
            self.close(choice)
            self.refused.add(choice)
            return None
        holding, shadow.sure = shadow.holding, len(choice.tokens)
        if self.cache.layout.state_bytes:
            for mark in sorted(mark for mark in choice.marks if start < mark <= start + len(tokens))[-2:]:
                self.cache.plan_snapshot(holding, mark)
        return Chunk([self._known(token) for token in tokens], start, holding.tables, holding.state, holding.snapshots)

    def guess(self, choice: Choice, token: int) -> None:
        self._shadows[choice].guesses.append(token)

    def go_on(self, choice: Choice) -> Chunk | None:
        """The latest guess, if there is room to compute it."""
        shadow = self._shadows[choice]
        holding = shadow.holding
        if not self.cache.grow_by_guess(holding, holding.computed):
            return None
        if holding.undo:  # a snapshot is taken after a token, and this one is wanted before
            self.cache.copy_state(holding.state, holding.undo[-1][1])
        return Chunk([self._known(shadow.guesses[-1])], holding.computed, holding.tables, holding.state)

    def advance(self, choice: Choice, count: int) -> None:
        shadow = self._shadows[choice]
        holding = shadow.holding
        holding.computed += count
        if not shadow.guesses:
            if holding.snapshots or count > self.cache.layout.page_tokens:
                self.cache.publish(choice.salt, choice.tokens, holding)
            self.cache.slide(holding)

    def close(self, choice: Choice, *, reusable: bool = True) -> None:
        """To be `reusable`, it must have been settled."""
        self.refused.discard(choice)
        if shadow := self._shadows.pop(choice, None):
            if reusable:
                self.cache.publish(choice.salt, choice.tokens, shadow.holding, last=True)
            self.cache.close(shadow.holding)
            self.cache.trim()

    def _known(self, token: int) -> int:
        """The other model's vocabulary may be padded further, and its media are not for this one."""
        return token if 0 <= token < self._vocab_size else 0
