"""Runners for a model with its own drafter, which reads the hidden states of that model, its target."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stoker.backends.pipeline import JoinedSlots, LogitsRunner, Pipeline, pools_of
from stoker.backends.runner import NO_PAGE, Batch, Chunk, Lender, Reading, Runner
from stoker.backends.runners import build_runner
from stoker.checkpoint.files import ChangedFileError
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.errors import ModelError
from stoker.graph.cache import CacheLayout, reaches_of
from stoker.graph.drafter import BlockProgram, DrafterProgram, carry_layout, hiding_keys_before, within
from stoker.graph.program import Program, Reach
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Placement
from stoker.system.memory import Bytes, SlotMemory, round_up
from stoker.system.progress import Progress

log = logging.getLogger("stoker")


class DrafterParts(NamedTuple):
    config: Config
    program: DrafterProgram
    placement: Placement
    progress: Progress


class _Embeddings:
    """The target's table, read from its file a few rows at a time, so that memory holds no second copy."""

    def __init__(self, program: DrafterProgram) -> None:
        self._table, self._scale, self._lost = program.table, program.table_scale, False
        self.width = program.table.columns

    def of(self, tokens: Sequence[int] | NDArray[np.integer]) -> Floats:
        distinct, places = np.unique(np.clip(tokens, 0, None), return_inverse=True)
        try:
            if not self._lost:
                return (self._table.read_rows(distinct).floats() * np.float32(self._scale))[places]
        except ChangedFileError as error:
            self._lost = True
            log.warning("%s, so the model's drafter will guess badly.", error)
        return np.zeros((len(tokens), self.width), np.float32)

    def beside(self, chunks: Sequence[Chunk], states: Floats) -> Floats:
        """A drafter's input, for each token of the chunks."""
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        rows = np.concatenate([self.of(tokens), states], axis=1)
        if media := [chunk.embeddings for chunk in chunks if chunk.embeddings is not None]:
            rows[tokens < 0, : self.width] = np.concatenate(media)
        return rows


class _Carry:
    """The target's hidden state at each place from which it can resume, in the host's memory."""

    def __init__(self, target: CacheLayout, width: int, slots: Sequence[int]) -> None:
        self.layout = carry_layout(target, width)
        [self.pool], [size] = pools_of(self.layout, target), self.layout.slot_bytes
        self._memory, self._width = SlotMemory(slots[self.pool], size), width
        self._slots = self._memory.slots

    def before(self, chunk: Chunk) -> Floats:
        return self._row(chunk.state, 0) if self.layout.state_bytes else self._paged(chunk, chunk.position - 1)

    def keep(self, chunk: Chunk, states: Floats) -> None:
        if self.layout.state_bytes:
            for position, slot in (*chunk.snapshots, (chunk.position + len(states), chunk.state)):
                self._row(slot, 0)[:] = states[position - chunk.position - 1]
        else:
            for position, state in enumerate(states, chunk.position):
                self._paged(chunk, position)[:] = state

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]

    def discard_slot(self, pool: int, slot: int) -> None:
        self._memory.discard(slot)

    def read_slot(self, pool: int, slot: int) -> Bytes:
        return np.array(self._slots[slot])

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None:
        self._slots[slot] = data

    def _paged(self, chunk: Chunk, position: int) -> Floats:
        page, row = divmod(position, self.layout.page_tokens)
        return self._row(chunk.tables[self.pool][page], row)

    def _row(self, slot: int, row: int) -> Floats:
        return np.frombuffer(self._slots[slot], np.float32, self._width, 4 * self._width * row)


class SharingRunner(JoinedSlots):
    """The drafter's keys and values lie in the target's pages, and each of the target's steps writes them."""

    _target: Runner

    def __getattr__(self, name: str) -> Any:
        """Whatever else the target can do, such as give memory back."""
        return getattr(self._target, name)

    def _step_target(self, batch: Batch, width: int) -> tuple[list[Reading], Floats]:
        """Also gives every row's hidden state, of which the batch gets the last `width` columns."""
        whole = replace(batch, probed=list(range(sum(len(chunk.tokens) for chunk in batch.chunks))))
        readings, states = self._target.step(whole), cast(Floats, whole.states)
        batch.states = states[list(batch.probed), -width:] if batch.probed else None
        return readings, states


def _slots(layout: CacheLayout, memory: MemoryPlan) -> tuple[int, ...]:
    return memory.pool_slots or tuple(max(1, memory.cache_bytes // size) for size in layout.slot_bytes)


class MtpRunner(SharingRunner):
    """The drafter's entry for a token pairs that with the hidden state before it. The first token has none.

    So a page depends on no token beyond it, and is forked, evicted and saved like any other.
    The target must be that of `DrafterProgram.exposing`.
    """

    def __init__(self, target: Runner, memory: MemoryPlan, parts: DrafterParts) -> None:
        (config, program, placement, progress), whole = parts, target.layout
        slots = _slots(whole, memory)
        # Its positions start whole pages on, where a chunked reach hides the place of the first token.
        self._group, self._shift = whole.reaches.index(Reach()), round_up(memory.context, whole.page_tokens)
        self._no_pages = np.full(self._shift // whole.page_tokens, NO_PAGE, np.int32)
        own = replace(placement.memory, context=2 * self._shift, pool_slots=(slots[self._group],))
        shifted = hiding_keys_before(program, self._shift + 1)
        self._drafter = build_runner(config, shifted, replace(placement, memory=own), progress)
        self._target, self._embeddings, self._width = target, _Embeddings(program), program.state_width
        self._carry = _Carry(whole, self._width, slots)
        self.vocab_size, self.draft_vocab_size = target.vocab_size, self._drafter.vocab_size
        shares = (cast(LogitsRunner, target), self._drafter, self._carry)
        pools = range(len(slots)), [self._group], [self._carry.pool]
        super().__init__(program.beside(whole, self._drafter.layout), shares, pools)

    def step(self, batch: Batch) -> list[Reading]:
        ends = list(accumulate(len(chunk.tokens) for chunk in batch.chunks))
        readings, states = self._step_target(batch, self._embeddings.width)
        earlier = np.roll(states := states[:, : self._width], 1, axis=0)
        for chunk, start, end in zip(batch.chunks, [0, *ends], ends, strict=False):
            earlier[start] = self._carry.before(chunk) if chunk.position else 0
            self._carry.keep(chunk, states[start:end])
        if chunks := self._own_chunks(batch.chunks, earlier):
            self._drafter.step(Batch(chunks, []))
        return readings

    def first_state(self, chunk: Chunk) -> Floats | None:
        return self._carry.before(chunk)

    def guess(self, batch: Batch, states: Floats, depth: int) -> list[Reading]:
        """Its entries lie past what the target has computed, where the step that checks them will write over them."""
        readings = self._drafter.step(own := replace(batch, chunks=self._own_chunks(batch.chunks, states)))
        batch.states = cast(Floats, own.states)[:, : self._width]
        return readings

    def _own_chunks(self, chunks: Sequence[Chunk], earlier: Floats) -> list[Chunk]:
        rows, own, end = self._embeddings.beside(chunks, earlier), [], 0
        for chunk in chunks:
            first, stop = max(1, chunk.position), chunk.position + len(chunk.tokens)
            end, count = end + len(chunk.tokens), stop - first
            if count:
                turns = np.arange(first, stop, dtype=np.int32) if chunk.rope_positions is None else chunk.rope_positions
                table = cast(Sequence[int], np.concatenate([self._no_pages, chunk.tables[self._group]]))
                own.append(Chunk([-1] * count, self._shift + first, [table], embeddings=rows[end - count : end]))
                own[-1].rope_positions = np.broadcast_to(turns[..., -count:] - 1, (3, count))
        return own


class BlockRunner(SharingRunner):
    """The target must be that of `BlockProgram.exposing`."""

    def __init__(self, target: Runner, memory: MemoryPlan, parts: DrafterParts) -> None:
        (config, program, placement, progress), whole = parts, target.layout
        assert isinstance(program, BlockProgram)
        reaches = within(whole, CacheLayout(whole.page_tokens, reaches_of(program), ())).reaches
        self._groups, slots = [*map(whole.reaches.index, reaches)], _slots(whole, memory)
        own = replace(
            placement.memory,
            context=memory.context + program.block,
            pool_slots=tuple(slots[each] for each in self._groups),
        )
        placement = replace(placement, memory=own)
        self._guesser = build_runner(config, program, placement, progress)
        placement = replace(placement, stages=(replace(placement.stages[0], layers=range(1)),))
        self._reader = build_runner(
            config, program.reader, placement, progress, lender=Lender(None, _pools(self._guesser))
        )
        self._target, self._embeddings, self._mask = target, _Embeddings(program), program.mask
        self.vocab_size, self.draft_vocab_size = target.vocab_size, self._guesser.vocab_size
        self.block, self.most_blocks = program.block, placement.step_tokens // program.block
        shares, pools = (cast(LogitsRunner, target), self._guesser), (range(len(slots)), self._groups)
        super().__init__(program.beside(whole, self._guesser.layout), shares, pools)

    def step(self, batch: Batch) -> list[Reading]:
        readings, states = self._step_target(batch, width := self._embeddings.width)
        ends = list(accumulate(len(chunk.tokens) for chunk in batch.chunks))
        self._reader.step(Batch([*map(self._own_chunk, batch.chunks, np.split(states[:, :-width], ends[:-1]))], []))
        return readings

    def guess_blocks(self, batch: Batch) -> list[Reading]:
        """A block's entries lie past what the target has computed, where its steps will write over them."""
        blocks = (self._embeddings.of([*chunk.tokens, *[self._mask] * (self.block - 1)]) for chunk in batch.chunks)
        return self._guesser.step(
            replace(batch, chunks=[*map(partial(self._own_chunk, causal=False), batch.chunks, blocks)])
        )

    def _own_chunk(self, chunk: Chunk, rows: Floats, causal: bool = True) -> Chunk:
        tables = [chunk.tables[group] for group in self._groups]
        return Chunk([-1] * len(rows), chunk.position, tables, causal=causal, embeddings=rows)


def _pools(runner: Runner) -> Sequence[Any]:
    """Those of its last stage."""
    pools: Sequence[Any] = cast(Any, runner.stages[-1] if isinstance(runner, Pipeline) else runner).pools
    return pools


class AssistantRunner:
    """The drafter has no cache. It attends to the target's, from one position for all of its guesses."""

    def __init__(self, target: Runner, program: Program, placement: Placement, parts: DrafterParts) -> None:
        if placement.ranks > 1 or len(placement.stages) > 1:
            raise ModelError(f"{parts.config.model} reads the model's cache, which must then be on one device")
        lender = Lender(program, _pools(target))
        own = replace(parts.placement, memory=placement.memory)
        self._drafter = build_runner(parts.config, parts.program, own, parts.progress, lender=lender)
        self._target, self._embeddings, self._width = target, _Embeddings(parts.program), program.hidden.width
        self.draft_vocab_size = self._drafter.vocab_size
        self._latest: dict[tuple[int, int], tuple[Chunk, Floats]] = {}  # by block table and next position

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def step(self, batch: Batch) -> list[Reading]:
        drawn = [readout.row for readout in batch.readouts if not isinstance(readout.choice, int)]
        readings = self._target.step(whole := replace(batch, probed=[*batch.probed, *drawn]))
        self._latest, states = {}, cast(Floats, whole.states)
        batch.states = states[: len(batch.probed)] if batch.probed else None
        ends = list(accumulate(len(chunk.tokens) for chunk in batch.chunks))
        for place, row in enumerate(drawn, len(batch.probed)):
            chunk = batch.chunks[index := bisect_right(ends, row)]  # it is kept, so that no other list gets that id
            position = chunk.position + len(chunk.tokens) - ends[index] + row + 1
            self._latest[id(chunk.tables), position] = chunk, states[place]
        return readings

    def first_state(self, chunk: Chunk) -> Floats | None:
        return self._latest.get((id(chunk.tables), chunk.position), (None, None))[1]

    def guess(self, batch: Batch, states: Floats, depth: int) -> list[Reading]:
        rows, chunks = self._embeddings.beside(batch.chunks, states), []
        for index, chunk in enumerate(batch.chunks):
            newest = chunk.position - depth
            tables = [*map(_with_stand_in, chunk.tables)]
            chunks.append(Chunk([-1], newest - 1, tables, embeddings=rows[index : index + 1]))
            chunks[-1].rope_positions = np.full((3, 1), newest, np.int32)
        readings = self._drafter.step(own := replace(batch, chunks=chunks))
        batch.states = cast(Floats, own.states)[:, : self._width]
        return readings


def _with_stand_in(table: Sequence[int]) -> Sequence[int]:
    """One position back, a window may start on a page that has gone. It is not read, but a back end may look for it."""
    gone = bisect_left(table, True, key=lambda page: page != NO_PAGE)
    return [*table[: gone - 1], table[gone], *table[gone:]] if gone else table


class UndraftedRunner:
    """A target that exposes more than its hidden state of `width`, for a drafter that then failed to load."""

    def __init__(self, target: Runner, width: int) -> None:
        self._target, self._width = target, width

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def step(self, batch: Batch) -> list[Reading]:
        readings = self._target.step(batch)
        batch.states = None if batch.states is None else batch.states[:, -self._width :]
        return readings


def with_drafter(target: Runner, program: Program, placement: Placement, parts: DrafterParts) -> Runner:
    """`program` and `placement` are the target's."""
    if parts.program.streams > 1 and placement.ranks > 1:
        raise ModelError("a drafter that reads several residual streams cannot be combined with tensor_parallel_size")
    if parts.program.has_cache:
        return (BlockRunner if isinstance(parts.program, BlockProgram) else MtpRunner)(target, placement.memory, parts)
    return cast(Runner, AssistantRunner(target, program, placement, parts))
