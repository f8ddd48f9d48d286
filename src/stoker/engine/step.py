"""A step's batch, and what each of its readings is for."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stoker.backends.runner import Batch, Chunk, Readout
from stoker.engine.cache.blocks import Cache
from stoker.engine.task import ChoiceState
from stoker.graph.program import TOKEN_TYPE_AXIS


class Part(Struct, gc=False):
    """A choice's share of a step: `count` tokens, which are its `last` if they leave none to compute.

    A position plus `shift` is a row of the batch. Its readings are of the prompt's tokens after the `scored` positions,
    then a new token for each of `drawing`, then one after each guess. `probed` is its share of the batch's states.
    """

    choice: ChoiceState
    count: int
    last: bool
    shift: int
    scored: Sequence[int] = ()
    probed: slice | None = None
    drawing: Sequence[ChoiceState] = ()
    guesses: Sequence[int] = ()


class Step:
    """`add` gives a choice its rows, and `ask` its readouts. `wanted` are all the rows that may be read."""

    def __init__(self, cache: Cache, vocab_size: int, causal: bool = True) -> None:
        self._probed: list[int] = []
        self.batch = Batch([], [], self._probed)
        self.parts: list[Part] = []
        self.wanted: list[int] = []
        self.guesses = 0
        self._cache, self._vocab_size, self._causal, self._rows = cache, vocab_size, causal, 0

    def add(self, choice: ChoiceState, count: int) -> Part:
        task, block_table = choice.task, choice.block_table
        assert block_table
        start, end = block_table.computed, block_table.computed + count
        part = Part(choice, count, end >= len(choice.tokens), self._rows - start)
        if task.probing:
            if rows := [part.shift + at for at in task.probing.positions_within(start, end)]:
                part.probed = slice(len(self._probed), len(self._probed) + len(rows))
                self._probed += rows
                self.wanted += rows
        elif choice.logits_from is not None:
            part.scored = range(max(start, choice.logits_from), min(end, len(task.prompt) - 1))
            self.wanted += (part.shift + at for at in part.scored)
        if part.last and task.max_tokens:
            self.wanted.append(self._rows + count - 1)
        tokens = choice.tokens[start:end] or [0]  # which stands for one that is still being drawn
        chunk = Chunk(
            tokens, start, block_table.tables, block_table.state, block_table.snapshots, choice.adapter, self._causal
        )
        if task.media:
            task.media.fill(chunk)
        if not self._causal:
            chunk.rope_positions = np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
            chunk.rope_positions[TOKEN_TYPE_AXIS] = task.token_types or 0
        self.batch.chunks.append(chunk)
        self.parts.append(part)
        self._rows += count
        return part

    def ask(self, part: Part) -> None:
        """In the order of `parts`, once the choice has all its earlier tokens."""
        choice, task, readouts = part.choice, part.choice.task, self.batch.readouts
        for at in part.scored:
            readouts.append(Readout(part.shift + at, task.prompt[at + 1], task.params.prompt_logprobs))
        if part.last and task.max_tokens:
            row = part.shift + len(choice.tokens) - 1
            part.drawing = (choice,)
            readouts.append(choice.readout(row, self._vocab_size))
            if not task.prefilled:
                part.drawing = choice, *(ChoiceState(task, index) for index in range(1, task.params.n))
                readouts += (each.readout(row, self._vocab_size) for each in part.drawing[1:])

    def guess(self, draft: list[int]) -> None:
        """Adds guesses to the newest part, which has been asked."""
        part, chunk = self.parts[-1], self.batch.chunks[-1]
        choice = part.choice
        assert choice.block_table
        part.guesses = self._add_guesses(choice, draft)
        chunk.tokens, chunk.snapshots = [*chunk.tokens, *part.guesses], [*chunk.snapshots, *choice.block_table.undo]
        if choice.task.media:
            choice.task.media.fill(chunk)
        self._rows += len(part.guesses)
        self.guesses += len(part.guesses)

    def _add_guesses(self, choice: ChoiceState, draft: list[int]) -> list[int]:
        """As many as could be drawn, and as the cache has room for without preempting anything."""
        block_table, readouts = choice.block_table, self.batch.readouts
        assert block_table
        taken = 0
        for token in draft:
            if not 0 <= token < self._vocab_size or not choice.suppose(token, readouts[-1]):
                break
            if not self._cache.grow_by_guess(block_table, len(choice.tokens) + taken):
                break
            taken += 1
            readouts.append(choice.readout(self._rows - 1 + taken, self._vocab_size))
        return choice.retract()[:taken]
