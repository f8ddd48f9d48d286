"""Guesses from a model's own drafter. It has no cache of its own, so it never has to catch up."""

import time
from collections.abc import Callable, Mapping
from itertools import islice
from typing import cast

import numpy as np
from msgspec.structs import replace

from stoker.backends.runner import Batch, BlockDraftingRunner, Chunk, DraftingRunner, Runner
from stoker.checkpoint.weight import Floats
from stoker.engine.cache.blocks import Cache
from stoker.engine.cache.prefix_tree import common_length
from stoker.engine.speculation.drafter import TrackRecord, fitted
from stoker.engine.task import ChoiceState


class OwnDrafter:
    """`runner` and `cache` are the engine's."""

    one_pass = False

    def __init__(self, runner: Runner, cache: Cache, clock: Callable[[], float] = time.perf_counter) -> None:
        self._runner, self._cache, self._clock, self._record = runner, cache, clock, TrackRecord()
        self._latest: dict[ChoiceState, tuple[int, list[int]]] = {}  # where each one's guesses began, and they

    def chances(self, choice: ChoiceState, most: int) -> list[float]:
        self._learn(choice)
        return [self._record.chance(choice)] * most

    def round_seconds(self, choices: list[ChoiceState]) -> float:
        return self._record.round_of(len(choices)).value

    def draft(self, counts: Mapping[ChoiceState, int]) -> dict[ChoiceState, list[int]]:
        self._record.attempt(lambda: self._guess(counts))
        drafts = {choice: choice.retract() for choice in counts}
        self._latest |= {choice: (len(choice.tokens), draft) for choice, draft in drafts.items()}
        return drafts

    def passed_over(self, choices: list[ChoiceState], seconds: float) -> None:
        self._record.passed_over(len(choices), seconds)

    def forget(self, choice: ChoiceState) -> None:
        self._learn(choice)
        self._record.forget(choice)

    def flush_cache(self) -> None:
        pass

    def _learn(self, choice: ChoiceState) -> None:
        if latest := self._latest.pop(choice, None):
            start, draft = latest
            # No draft at all is a miss, as where a grammar allows none of the drafter's vocabulary.
            right = common_length(draft, outcome := choice.tokens[start : start + max(1, len(draft))])
            self._record.learn(choice, [True] * right + [False] * (right < len(outcome)))

    def _guess(self, counts: Mapping[ChoiceState, int]) -> None:
        """Leaves the guesses in each choice."""
        size = (runner := cast(DraftingRunner, self._runner)).draft_vocab_size
        states = {choice: state for choice in counts if (state := runner.first_state(_newest(choice))) is not None}
        for depth in range(max(counts.values(), default=0)):
            began = self._clock()
            if not (
                choices := [choice for choice in states if depth < counts[choice] and self._has_room(choice, depth)]
            ):
                return
            readouts = [fitted(choice.readout(row, size), size) for row, choice in enumerate(choices)]
            batch = Batch([*map(_newest, choices)], readouts, range(len(choices)))
            readings = runner.guess(batch, np.stack([states[choice] for choice in choices]), depth)
            states = {
                choice: state
                for choice, readout, reading, state in zip(
                    choices, readouts, readings, cast(Floats, batch.states), strict=True
                )
                if reading.token >= 0 and choice.suppose(reading.token, readout)
            }
            self._record.round_of(len(choices)).add(self._clock() - began)

    def _has_room(self, choice: ChoiceState, more: int) -> bool:
        assert choice.block_table
        return self._cache.grow(choice.block_table, len(choice.tokens) + more)


class BlockDrafter(OwnDrafter):
    """All of a block is drawn at once, so only its first guess heeds a grammar, and penalties count none of them."""

    one_pass = True

    def chances(self, choice: ChoiceState, most: int) -> list[float]:
        return super().chances(choice, min(most, cast(BlockDraftingRunner, self._runner).block - 1))

    def _guess(self, counts: Mapping[ChoiceState, int]) -> None:
        began, runner = self._clock(), cast(BlockDraftingRunner, self._runner)
        size, block = runner.draft_vocab_size, runner.block
        if not (choices := [each for each in list(counts)[: runner.most_blocks] if self._has_room(each, block - 1)]):
            return
        readouts = []
        for index, choice in enumerate(choices):
            readouts.append(first := fitted(choice.readout(index * block + 1, size), size))
            later = range(1, counts[choice])
            readouts += (replace(first, row=first.row + at, choice=choice.sampling(at), allowed=None) for at in later)
        readings = iter(runner.guess_blocks(Batch([*map(_newest, choices)], readouts)))
        for choice in choices:
            for reading in list(islice(readings, counts[choice])):
                if reading.token < 0 or not choice.suppose(reading.token, fitted(choice.readout(0, size), size)):
                    break
        self._record.round_of(len(choices)).add(self._clock() - began)


def _newest(choice: ChoiceState) -> Chunk:
    block_table, guesses = choice.block_table, choice.guesses
    assert block_table
    position = block_table.computed + len(guesses)
    chunk = Chunk((guesses or choice.tokens)[-1:], position, block_table.tables, block_table.state)
    if choice.task.media:
        choice.task.media.fill(chunk)
    return chunk
