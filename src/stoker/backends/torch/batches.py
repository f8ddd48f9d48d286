"""A batch as arrays: built and checked on the host, then sent to the device in one copy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.runner import NO_PAGE, Chunk
from stoker.backends.torch.device import Device, Parcel
from stoker.backends.torch.kernels import DeviceBatch, Run
from stoker.checkpoint.weight import Floats
from stoker.graph.cache import CacheLayout
from stoker.graph.limits import DELTA_TOKENS, SHORT_RUN, GraphShape, graph_shapes

Ints = NDArray[np.int32]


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
    graphs_prompts: bool = False

    @property
    def graph_shapes(self) -> list[GraphShape]:
        return graph_shapes(self.sequences, self.rows, self.guesses, self.graphs_prompts)


@dataclass(frozen=True)
class StepInputs:
    """All that operations read besides their inputs."""

    batch: DeviceBatch
    wanted: Tensor
    adapters: Tensor | None  # [row]; None if no row has one
    padding: Tensor | None  # [row, 1]: -1 in a padding row, and 0 in others
    embeddings: Tensor | None  # [row, width]


class Description:
    """Padded to a graph's `shape`, it has that many rows and runs, and every row is wanted."""

    def __init__(
        self, chunks: Sequence[Chunk], wanted: Sequence[int], bounds: Bounds, shape: GraphShape | None = None
    ) -> None:
        fields = [(0, len(c.tokens), c.position, c.state, c.adapter, c.causal, c.drawn) for c in chunks]
        table = _joined(fields).reshape(-1, len(Run._fields) + 1)
        self._runs, (starts, counts, firsts, states, own_adapters, _, drawn) = table[:, :-1], table.T
        starts[:] = counts.cumsum() - counts
        live, self._shape = int(counts.sum()), shape
        _require(live <= bounds.rows, "the batch is too large")
        _require(counts.all(), "a chunk is empty")
        _require(not wanted or (min(wanted) >= 0 and max(wanted) < live), "a wanted row is outside the batch")
        rows, run_count = (shape.rows, min(shape.rows, bounds.sequences)) if shape else (live, len(chunks))

        runs = np.zeros((run_count, len(Run._fields)), np.int32)
        runs[: len(chunks)], runs[len(chunks) :, 3] = self._runs, -1
        tokens, positions = np.zeros((2, rows), np.int32)
        owners, snapshots, adapters = np.full((3, rows), -1, np.int32)
        tokens[:live] = _joined([chunk.tokens for chunk in chunks])
        owners[:live], adapters[:live] = np.arange(len(chunks)).repeat(counts), own_adapters.repeat(counts)
        positions[:live] = np.arange(live) + (firsts - starts).repeat(counts)
        _require(tokens.max() < bounds.vocabulary, "a token is outside the vocabulary")
        _require(positions.min() >= 0 and positions.max() < bounds.context, "a position is outside the context")

        self._snapshots: list[tuple[int, int]] = []
        rope_positions = np.tile(positions, (3, 1))
        for row, chunk in zip(starts.tolist(), chunks, strict=True):
            for position, slot in chunk.snapshots:
                _require(0 < position - chunk.position <= len(chunk.tokens), "a snapshot is outside its chunk")
                self._snapshots.append((row + position - chunk.position - 1, slot))
                snapshots[row + position - chunk.position - 1] = slot
            if chunk.rope_positions is not None:
                rope_positions[:, row : row + len(chunk.tokens)] = chunk.rope_positions
        if bounds.layout.state_bytes and chunks:
            used = np.append(states, [slot for _, slot in self._snapshots])
            _require(used.min() >= 0 and used.max() < bounds.slots[-1], "a state is outside the cache")

        self.embeddings = _embeddings(chunks, tokens, bounds.width)
        self.fed = Parcel([starts[drawn >= 0], drawn[drawn >= 0]]) if drawn.max(initial=-1) >= 0 else None
        self._adapted = bool(shape) or adapters.max() >= 0
        # No kernel is given zero rows.
        selected = np.arange(rows, dtype=np.int32) if shape else np.array(wanted or [0], np.int32)
        stops, blocks = delta_blocks(self._runs if bounds.layout.state_bytes else self._runs[:0], snapshots)
        by_row = tokens, positions, rope_positions, owners, snapshots, stops, blocks
        tables = _tables(chunks, firsts, firsts + counts, run_count, bounds)
        self.parcel = Parcel([*by_row, runs, selected, adapters, np.minimum(owners, 0)[:, None], tables])

    def send(self, device: Device) -> StepInputs:
        embeddings = None if self.embeddings is None else device.send(Parcel([self.embeddings]))[0]
        *fields, tables = device.send(self.parcel)
        return self.step(fields, tables, embeddings)

    def step(self, fields: Sequence[Tensor], tables: Tensor, embeddings: Tensor | None) -> StepInputs:
        """`fields` and `tables` are the parcel's tensors."""
        tokens, positions, turns, owners, snapshots, stops, blocks, runs, wanted, adapters, padding = fields
        most = self._shape.run_tokens if self._shape else int(self._runs[:, 1].max())
        runs_on_host = [] if self._shape else list(map(Run._make, self._runs.tolist()))
        by_row = tokens, positions, turns, owners, snapshots, stops, blocks
        batch = DeviceBatch(*by_row, runs, tables.permute(1, 2, 0), most, runs_on_host, self._snapshots)
        return StepInputs(
            batch, wanted, adapters if self._adapted else None, padding if self._shape else None, embeddings
        )


def delta_blocks(runs: Ints, snapshots: Ints) -> tuple[Ints, Ints]:
    """`DeviceBatch.stops` and `DeviceBatch.blocks`."""
    stops, blocks = np.zeros((2, len(snapshots)), np.int32)
    firsts: list[int] = []
    for start, tokens in runs[runs[:, 1] > SHORT_RUN, :2].tolist():
        saved = start + 1 + np.flatnonzero(snapshots[start : start + tokens - 1] >= 0)
        for first, stop in pairwise([start, *saved.tolist(), start + tokens]):
            stops[first:stop] = stop
            firsts += range(first, stop, DELTA_TOKENS)
    blocks[: len(firsts)] = firsts
    return stops, np.append(np.int32(len(firsts)), blocks)


def _tables(chunks: Sequence[Chunk], starts: Ints, ends: Ints, runs: int, bounds: Bounds) -> Ints:
    """[page, group, run], so that a narrow table is the start of a wide one."""
    layout = bounds.layout
    stops = -(-ends // layout.page_tokens)
    tables = np.full((stops.max(initial=1), len(layout.reaches), runs), NO_PAGE, np.int32)
    pages, lengths = np.arange(len(tables)), stops.tolist()
    for group, reach in enumerate(layout.reaches):
        rows = [chunk.tables[group] for chunk in chunks]
        if list(map(len, rows)) != lengths:
            rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        listed, held = _joined(rows), pages < stops[:, None]
        _require(len(listed) == stops.sum(), "a page table is too short")
        own = tables[:, group, : len(chunks)].T
        own[held] = listed
        if reach.window:
            held &= pages >= np.array([*map(reach.first_key, starts.tolist())], int)[:, None] // layout.page_tokens
            own[~held], listed = NO_PAGE, own[held]
        _require(((listed >= 0) & (listed < bounds.slots[group])).all(), "a page is outside the cache")
    return tables


def _joined(rows: Iterable[Iterable[int]]) -> Ints:
    return np.fromiter(chain.from_iterable(rows), np.int32)


def _embeddings(chunks: Sequence[Chunk], tokens: Ints, width: int) -> Floats | None:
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
