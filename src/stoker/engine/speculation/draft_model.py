"""Guesses from a smaller model. It draws with the request's own settings and uniforms, so it tends to draw alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stoker.backends.runner import Batch, Chunk, Runner
from stoker.engine.cache.blocks import BlockTable, Cache
from stoker.engine.cache.prefix_tree import common_length
from stoker.engine.speculation.drafter import Median, TrackRecord, fitted
from stoker.engine.task import ChoiceState

_HORIZON = 256  # tokens of a reply, at most, over which catching up must pay for itself


@dataclass(slots=True)
class _Shadow:
    """`guesses` followed the first `sure` tokens. All but the last of them have been computed."""

    block_table: BlockTable
    sure: int = 0
    guesses: list[int] = field(default_factory=list)


class DraftCache:
    """A sequence that finds no room goes without guesses until another leaves."""

    def __init__(self, cache: Cache, vocab_size: int) -> None:
        self.cache, self._vocab_size = cache, vocab_size
        self.refused: set[ChoiceState] = set()
        self._shadows: dict[ChoiceState, _Shadow] = {}

    def behind(self, choice: ChoiceState) -> int:
        shadow = self._shadows.get(choice)
        return len(choice.tokens) - (shadow.block_table.computed if shadow else 0)

    def settle(self, choice: ChoiceState) -> list[bool]:
        """Takes back the guesses that were wrong. Says which were right, up to the first that was not."""
        shadow = self._shadows.get(choice)
        if shadow and shadow.block_table.computed >= shadow.sure == len(choice.tokens):
            self.close(choice, reusable=False)  # the main step failed, and a state cannot go back to before the draft
            return []
        if not shadow or not shadow.guesses:
            return []
        outcome = choice.tokens[shadow.sure : shadow.sure + len(shadow.guesses)]
        right, shadow.guesses = common_length(shadow.guesses, outcome), []
        # The sequence's last token stays to be computed, for its logits.
        self.cache.settle(
            shadow.block_table, min(shadow.sure + right, shadow.block_table.computed, len(choice.tokens) - 1)
        )
        self.cache.slide(shadow.block_table)
        return [True] * right + [False] * (right < len(outcome))

    def catch_up(self, choice: ChoiceState, most: int) -> Chunk | None:
        """The next of the sequence's own tokens."""
        known = choice in self._shadows
        if not known and (opened := self.cache.open(self.cache.match(choice.salt, choice.tokens[:-1]))):
            self._shadows[choice] = _Shadow(opened)
        shadow = self._shadows.get(choice)
        start = shadow.block_table.computed if shadow else 0
        tokens = choice.tokens[start : start + most]
        if not shadow or not self.cache.grow(shadow.block_table, start + len(tokens)):
            self.close(choice)
            self.refused.add(choice)
            return None
        block_table, shadow.sure = shadow.block_table, len(choice.tokens)
        if self.cache.layout.state_bytes:
            for mark in sorted(mark for mark in choice.marks if start < mark <= start + len(tokens))[-2:]:
                self.cache.plan_snapshot(block_table, mark)
        return Chunk(
            [self._known(token) for token in tokens],
            start,
            block_table.tables,
            block_table.state,
            block_table.snapshots,
        )

    def guess(self, choice: ChoiceState, token: int) -> None:
        self._shadows[choice].guesses.append(token)

    def go_on(self, choice: ChoiceState) -> Chunk | None:
        """The latest guess, if there is room to compute it."""
        shadow = self._shadows[choice]
        block_table = shadow.block_table
        if not self.cache.grow_by_guess(block_table, block_table.computed):
            return None
        if block_table.undo:  # a snapshot is taken after a token, and this one is wanted before
            self.cache.copy_state(block_table.state, block_table.undo[-1][1])
        return Chunk([self._known(shadow.guesses[-1])], block_table.computed, block_table.tables, block_table.state)

    def advance(self, choice: ChoiceState, count: int) -> None:
        shadow = self._shadows[choice]
        block_table = shadow.block_table
        block_table.computed += count
        if not shadow.guesses:
            if block_table.snapshots or count > self.cache.layout.page_tokens:
                self.cache.publish(choice.salt, choice.tokens, block_table)
            self.cache.slide(block_table)

    def close(self, choice: ChoiceState, *, reusable: bool = True) -> None:
        """To be `reusable`, it must have been settled."""
        self.refused.discard(choice)
        if shadow := self._shadows.pop(choice, None):
            if reusable:
                self.cache.publish(choice.salt, choice.tokens, shadow.block_table, last=True)
            self.cache.close(shadow.block_table)
            self.cache.trim()

    def _known(self, token: int) -> int:
        """The other model's vocabulary may be padded further, and its media are not for this one."""
        return token if 0 <= token < self._vocab_size else 0


class DraftModel:
    one_pass = False

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        context: int,
        step_tokens: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner, self.shadows = runner, DraftCache(cache, runner.vocab_size)
        self._context, self._step_tokens, self._clock = context, step_tokens, clock
        self._record, self._token_seconds = TrackRecord(), Median()

    def chances(self, choice: ChoiceState, most: int) -> list[float]:
        self._learn(choice)
        if choice in self.shadows.refused:
            return []
        return [self._record.chance(choice)] * min(most, self._context - len(choice.tokens))

    def round_seconds(self, choices: list[ChoiceState]) -> float:
        seconds = self._record.round_of(len(choices)).value
        for choice in choices:  # a round is worth about two tokens
            horizon = min(_HORIZON, choice.task.max_tokens - choice.generated)
            seconds += 2 * self._token_seconds.value * (self.shadows.behind(choice) - 1) / horizon
        return seconds

    def draft(self, counts: Mapping[ChoiceState, int]) -> dict[ChoiceState, list[int]]:
        if not self._record.attempt(lambda: self._guess(counts)):
            for choice in counts:
                self.shadows.close(choice, reusable=False)
                self.shadows.refused.add(choice)
        return {choice: choice.retract() for choice in counts}

    def passed_over(self, choices: list[ChoiceState], seconds: float) -> None:
        def catching_up() -> float:
            return self._token_seconds.value * sum(map(self.shadows.behind, choices))

        self._record.passed_over(len(choices), seconds, catching_up)

    def forget(self, choice: ChoiceState) -> None:
        self._learn(choice)
        self._record.forget(choice)
        if choice not in self.shadows.refused:
            self.shadows.refused.clear()
        self.shadows.close(choice)

    def flush_cache(self) -> None:
        self.shadows.cache.flush()

    def _learn(self, choice: ChoiceState) -> None:
        self._record.learn(choice, self.shadows.settle(choice))

    def _guess(self, counts: Mapping[ChoiceState, int]) -> None:
        """Leaves the guesses in each choice. A long prompt takes several calls to catch up with."""
        chunks: dict[ChoiceState, Chunk] = {}
        budget = self._step_tokens
        for choice in sorted(counts, key=self.shadows.behind):
            if budget and (chunk := self.shadows.catch_up(choice, budget)):
                chunks[choice] = chunk
                budget -= len(chunk.tokens)
        while chunks:
            guessed = [choice for choice in self._step(chunks) if len(choice.guesses) < counts[choice]]
            chunks = {choice: chunk for choice in guessed if (chunk := self.shadows.go_on(choice))}

    def _step(self, chunks: Mapping[ChoiceState, Chunk]) -> list[ChoiceState]:
        """Returns those that have one more guess."""
        began, drawing, readouts, rows = self._clock(), [], [], 0
        for choice, chunk in chunks.items():
            rows += len(chunk.tokens)
            if chunk.position + len(chunk.tokens) >= len(choice.tokens):
                drawing.append(choice)
                readouts.append(fitted(choice.readout(rows - 1, self.runner.vocab_size), self.runner.vocab_size))
        readings = self.runner.step(Batch(list(chunks.values()), readouts))
        for choice, chunk in chunks.items():
            self.shadows.advance(choice, len(chunk.tokens))
        guessed = []
        for choice, readout, reading in zip(drawing, readouts, readings, strict=True):
            if reading.token >= 0:
                self.shadows.guess(choice, reading.token)
                if choice.suppose(reading.token, readout):
                    guessed.append(choice)
        seconds = self._clock() - began
        if rows <= 2 * len(chunks):
            self._record.round_of(len(chunks)).add(seconds)
        elif rows >= 16:
            self._token_seconds.add(seconds / rows)
        return guessed
