"""A step's batch, and what each of its readings is for."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from stoker.backends.program import TOKEN_TYPE_AXIS
from stoker.backends.runner import Batch, Chunk, Reading, Readout
from stoker.engine.cache import Cache
from stoker.engine.choice import Choice


@dataclass(slots=True)
class Part:
    """A choice's share of a step.

    Its readings are of `scored` prompt tokens, then a new token for each of `drawing`, then one after each guess.
    `probed` is its share of the batch's states.
    """

    choice: Choice
    count: int
    scored: int
    drawing: list[Choice]
    guesses: list[int]
    probed: slice | None = None


class Step:
    def __init__(self, cache: Cache, vocab_size: int, causal: bool = True) -> None:
        self._probed: list[int] = []
        self.batch = Batch([], [], self._probed)
        self.parts: list[Part] = []
        self.guesses = 0
        self._cache, self._vocab_size, self._causal, self._rows = cache, vocab_size, causal, 0

    def add(self, choice: Choice, count: int, draft: list[int] | None) -> None:
        task, holding, readouts = choice.task, choice.holding, self.batch.readouts
        assert holding
        row, start, end = self._rows, holding.computed, holding.computed + count
        scored, probed = range(0), None
        if task.probing:
            if positions := task.probing.positions_before(end):
                probed = slice(len(self._probed), len(self._probed) + len(positions))
                self._probed += [row + at - start for at in positions]
        elif choice.logits_from is not None:
            scored = range(max(start, choice.logits_from), min(end, len(task.prompt) - 1))
            readouts += (Readout(row + at - start, task.prompt[at + 1], task.params.prompt_logprobs) for at in scored)
        drawing = []
        if end == len(choice.tokens) and task.max_tokens:
            drawing = [choice] if task.prefilled else [choice, *(Choice(task, i) for i in range(1, task.params.n))]
            readouts += [each.readout(row + count - 1, self._vocab_size) for each in drawing]
        guesses = self._add_guesses(choice, draft) if draft else []
        tokens, snapshots = choice.tokens[start:end] + guesses, holding.snapshots + holding.undo
        chunk = Chunk(tokens, start, holding.tables, holding.state, snapshots, choice.adapter, self._causal)
        if task.media:
            task.media.fill(chunk)
        if not self._causal:
            chunk.rope_positions = np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
            chunk.rope_positions[TOKEN_TYPE_AXIS] = task.token_types or 0
        self.batch.chunks.append(chunk)
        self.parts.append(Part(choice, count, len(scored), drawing, guesses, probed))
        self._rows += len(tokens)
        self.guesses += len(guesses)

    def share_out(self, readings: list[Reading]) -> list[tuple[Part, list[Reading]]]:
        rest = iter(readings)
        return [(part, list(islice(rest, part.scored + len(part.drawing) + len(part.guesses)))) for part in self.parts]

    def _add_guesses(self, choice: Choice, draft: list[int]) -> list[int]:
        """As many as could be drawn, and as the cache has room for without preempting anything."""
        holding, readouts = choice.holding, self.batch.readouts
        assert holding
        taken = 0
        for token in draft:
            if not 0 <= token < self._vocab_size or not choice.suppose(token, readouts[-1]):
                break
            if not self._cache.grow_by_guess(holding, len(choice.tokens) + taken):
                break
            taken += 1
            readouts.append(choice.readout(self._rows + taken, self._vocab_size))
        return choice.retract()[:taken]
