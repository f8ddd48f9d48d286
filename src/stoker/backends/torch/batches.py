"""A batch as arrays: built and checked on the host, then sent to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.runner import NO_PAGE, CacheLayout, Chunk
from stoker.backends.torch.device import Device, Parcel
from stoker.backends.torch.kernels import DeviceBatch, Run
from stoker.backends.torch.limits import GraphShape, graph_shapes
from stoker.checkpoint.weight import Floats


@dataclass(frozen=True)
class Bounds:
    """What a batch must keep within. An index outside them would be an illegal address, which ends the process."""

    layout: CacheLayout
    slots: tuple[int, ...]  # of each pool
    vocabulary: int
    width: int  # of an embedding
    rows: int
    sequences: int
    context: int
    guesses: int = 0  # that may follow a decoding sequence's token

    @property
    def graph_shapes(self) -> list[GraphShape]:
        return graph_shapes(self.sequences, self.rows, self.guesses)


@dataclass(frozen=True)
class Step:
    """All that operations read besides their inputs."""

    batch: DeviceBatch
    wanted: Tensor
    adapters: Tensor | None  # [row]; None if no row has one
    padding: Tensor | None  # [row, 1]: -1 in a padding row, and 0 in others
    embeddings: Tensor | None  # [row, width]


class Description:
    """With `padded`, there are that many rows and runs, and every row is wanted."""

    def __init__(self, chunks: Sequence[Chunk], wanted: Sequence[int], bounds: Bounds, padded: int = 0) -> None:
        self.runs: list[Run] = []
        self.snapshots: list[tuple[int, int]] = []
        live = 0
        for chunk in chunks:
            self.runs.append(Run(live, len(chunk.tokens), chunk.position, chunk.state, chunk.adapter, chunk.causal))
            for position, slot in chunk.snapshots:
                _require(0 < position - chunk.position <= len(chunk.tokens), "a snapshot is outside its chunk")
                self.snapshots.append((live + position - chunk.position - 1, slot))
            live += len(chunk.tokens)
        _require(live <= bounds.rows, "the batch is too large")
        _require(all(0 <= row < live for row in wanted), "a wanted row is outside the batch")
        rows = padded or live

        runs = np.zeros((padded or len(chunks), len(Run._fields)), np.int32)
        runs[: len(chunks)], runs[len(chunks) :, 3] = np.reshape(self.runs, (-1, len(Run._fields))), -1
        starts, counts, firsts, states, own_adapters, _ = runs[: len(chunks)].T
        tokens, positions = np.zeros((2, rows), np.int32)
        owners, snapshots, adapters = np.full((3, rows), -1, np.int32)
        tokens[:live] = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32, live)
        owners[:live], adapters[:live] = np.arange(len(chunks)).repeat(counts), own_adapters.repeat(counts)
        positions[:live] = np.arange(live) + (firsts - starts).repeat(counts)
        for row, slot in self.snapshots:
            snapshots[row] = slot
        _require(tokens.max() < bounds.vocabulary, "a token is outside the vocabulary")
        _require(counts.all(), "a chunk is empty")
        _require(positions.min() >= 0 and positions.max() < bounds.context, "a position is outside the context")
        if bounds.layout.state_bytes:
            used = [*states.tolist(), *(slot for _, slot in self.snapshots)]
            _require(all(0 <= slot < bounds.slots[-1] for slot in used), "a state is outside the cache")

        rope_positions = np.tile(positions, (3, 1))
        for run, chunk in zip(self.runs, chunks, strict=True):
            if chunk.rope_positions is not None:
                rope_positions[:, run.row : run.row + run.tokens] = chunk.rope_positions
        self.embeddings = _embeddings(chunks, tokens, bounds.width)
        self._padded, self._adapted = bool(padded), bool(padded) or adapters.max() >= 0
        # No kernel is given zero rows.
        selected = np.arange(rows, dtype=np.int32) if padded else np.array(wanted or [0], np.int32)
        padding = np.minimum(owners, 0)[:, None]
        tables = _tables(chunks, len(runs), bounds)
        self.parcel = Parcel(
            [tokens, positions, rope_positions, owners, snapshots, runs, selected, adapters, padding, tables]
        )

    def send(self, device: Device) -> Step:
        embeddings = None if self.embeddings is None else device.send(Parcel([self.embeddings]))[0]
        *fields, tables = device.send(self.parcel)
        return self.step(fields, tables, embeddings, max(run.tokens for run in self.runs))

    def step(self, fields: Sequence[Tensor], tables: Tensor, embeddings: Tensor | None, most: int) -> Step:
        """`fields` are the parcel's tensors, but for the last. No run has over `most` tokens."""
        tokens, positions, rope_positions, owners, snapshots, runs, wanted, adapters, padding = fields
        batch = DeviceBatch(
            tokens, positions, rope_positions, owners, snapshots, runs, tables, most, self.runs, self.snapshots
        )
        return Step(batch, wanted, adapters if self._adapted else None, padding if self._padded else None, embeddings)


def _tables(chunks: Sequence[Chunk], runs: int, bounds: Bounds) -> NDArray[np.int32]:
    layout = bounds.layout
    ends = [layout.pages(chunk.position + len(chunk.tokens)) for chunk in chunks]
    tables = np.full((len(layout.reaches), runs, max(ends, default=1)), NO_PAGE, np.int32)
    for group, reach in enumerate(layout.reaches):
        needed = 0
        for index, (chunk, end) in enumerate(zip(chunks, ends, strict=True)):
            first, table = reach.first_key(chunk.position) // layout.page_tokens, chunk.tables[group]
            _require(len(table) >= end, "a page table is too short")
            tables[group, index, first:end] = table[first:end]
            needed += end - first
        inside = np.count_nonzero((tables[group] >= 0) & (tables[group] < bounds.slots[group]))
        _require(inside == needed, "a page is outside the cache")
    return tables


def _embeddings(chunks: Sequence[Chunk], tokens: NDArray[np.int32], width: int) -> Floats | None:
    if tokens.min() >= 0:
        return None
    given = [chunk.embeddings for chunk in chunks if chunk.embeddings is not None]
    _require(sum(map(len, given)) == np.count_nonzero(tokens < 0), "each negative token needs an embedding")
    rows = np.zeros((len(tokens), width), np.float32)
    rows[tokens < 0] = np.concatenate(given)
    return rows


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
