"""Runs a model's stages one after another."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from stoker.backends.runner import Batch, CacheMemory, Chunk, Reading, Runner, SlotBytes
from stoker.checkpoint.weight import Floats
from stoker.graph.cache import CacheLayout, joined_layout
from stoker.system.memory import Bytes


class LogitsRunner(Runner, SlotBytes, Protocol):
    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        """Runs the batch, and yields the logits of `rows` in blocks. Each block may overwrite the last."""


def pools_of(part: CacheLayout, whole: CacheLayout) -> list[int]:
    """For each of a stage's pools, the whole model's pool that it is a share of."""
    return [*map(whole.reaches.index, part.reaches), *([len(whole.reaches)] if part.state_bytes else [])]


class SlotShare(CacheMemory, SlotBytes, Protocol):
    layout: CacheLayout


class JoinedSlots:
    """Slots of which each holder has a share. `pools` has, for each holder's pools, the whole's that they belong to."""

    def __init__(self, layout: CacheLayout, holders: Sequence[SlotShare], pools: Sequence[Sequence[int]]) -> None:
        self.layout, self._holders, self._pools = layout, holders, pools

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        for holder, own in self._shares(pool):
            holder.copy_slot(own, source, target)

    def discard_slot(self, pool: int, slot: int) -> None:
        for holder, own in self._shares(pool):
            holder.discard_slot(own, slot)

    def read_slot(self, pool: int, slot: int) -> Bytes:
        return np.concatenate([holder.read_slot(own, slot) for holder, own in self._shares(pool)])

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None:
        for holder, own in self._shares(pool):
            share, data = np.split(data, [holder.layout.slot_bytes[own]])
            holder.write_slot(own, slot, share)

    def _shares(self, pool: int) -> list[tuple[SlotShare, int]]:
        pairs = zip(self._holders, self._pools, strict=True)
        return [(holder, own) for holder, pools in pairs for own, whole in enumerate(pools) if whole == pool]


class Pipeline(JoinedSlots):
    """The stream passes through host memory. It is small, and copies between GPUs are unreliable on some boards."""

    def __init__(self, stages: Sequence[LogitsRunner]) -> None:
        layout = joined_layout([stage.layout for stage in stages])
        super().__init__(layout, stages, [pools_of(stage.layout, layout) for stage in stages])
        self.stages, self.vocab_size = stages, stages[-1].vocab_size

    def step(self, batch: Batch) -> list[Reading]:
        last = replace(batch, chunks=self._reach_last(batch.chunks))
        readings, batch.states = self.stages[-1].step(last), last.states
        return readings

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        yield from self.stages[-1].logits(self._reach_last(chunks), rows)

    def _reach_last(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Runs the other stages, and returns the chunks that the last is to run."""
        if len(self.stages) == 1:
            return list(chunks)
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        own = [copy(chunk) for chunk in chunks]
        for stage, pools in zip(self.stages, self._pools, strict=True):
            for chunk, given in zip(own, chunks, strict=True):
                chunk.tables = [given.tables[group] for group in pools[: len(stage.layout.reaches)]]
            if stage is not self.stages[-1]:
                stream = np.concatenate([block.copy() for block in stage.logits(own, range(ends[-1]))])
                for chunk, end in zip(own, ends, strict=True):
                    chunk.tokens, chunk.embeddings = [-1] * len(chunk.tokens), stream[end - len(chunk.tokens) : end]
        return own
