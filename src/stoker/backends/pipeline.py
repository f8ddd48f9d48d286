"""Runs a model's stages one after another."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from stoker.backends.runner import Batch, Chunk, Reading, Runner, SlotBytes
from stoker.checkpoint.weight import Floats
from stoker.graph.cache import CacheLayout
from stoker.system.memory import Bytes


class LogitsRunner(Runner, SlotBytes, Protocol):
    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        """Runs the batch, and yields the logits of `rows` in blocks. Each block may overwrite the last."""


def joined_layout(layouts: Sequence[CacheLayout]) -> CacheLayout:
    """A slot has a share on each stage, under the same number."""
    sizes = {reach: 0 for layout in layouts for reach in layout.reaches}
    for layout in layouts:
        for reach, size in zip(layout.reaches, layout.page_bytes, strict=True):
            sizes[reach] += size
    state_bytes = sum(layout.state_bytes for layout in layouts)
    return CacheLayout(layouts[0].page_tokens, tuple(sizes), tuple(sizes.values()), state_bytes)


def pools_of(part: CacheLayout, whole: CacheLayout) -> list[int]:
    """For each of a stage's pools, the whole model's pool that it is a share of."""
    return [*map(whole.reaches.index, part.reaches), *([len(whole.reaches)] if part.state_bytes else [])]


class Pipeline:
    """The stream passes through host memory. It is small, and copies between GPUs are unreliable on some boards."""

    def __init__(self, stages: Sequence[LogitsRunner]) -> None:
        self.stages = stages
        self.layout, self.vocab_size = joined_layout([stage.layout for stage in stages]), stages[-1].vocab_size
        self._pools = [pools_of(stage.layout, self.layout) for stage in stages]

    def step(self, batch: Batch) -> list[Reading]:
        last = replace(batch, chunks=self._reach_last(batch.chunks))
        readings, batch.states = self.stages[-1].step(last), last.states
        return readings

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        yield from self.stages[-1].logits(self._reach_last(chunks), rows)

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        for stage, own in self._shares(pool):
            stage.copy_slot(own, source, target)

    def discard_slot(self, pool: int, slot: int) -> None:
        for stage, own in self._shares(pool):
            stage.discard_slot(own, slot)

    def read_slot(self, pool: int, slot: int) -> Bytes:
        return np.concatenate([stage.read_slot(own, slot) for stage, own in self._shares(pool)])

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None:
        for stage, own in self._shares(pool):
            share, data = np.split(data, [stage.layout.slot_bytes[own]])
            stage.write_slot(own, slot, share)

    def _shares(self, pool: int) -> list[tuple[LogitsRunner, int]]:
        pairs = zip(self.stages, self._pools, strict=True)
        return [(stage, pools.index(pool)) for stage, pools in pairs if pool in pools]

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
