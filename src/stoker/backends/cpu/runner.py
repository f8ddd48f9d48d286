"""Runs batches on the CPU: one native call for the body, then the head and sampling on a few rows at a time."""

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.backends.cpu.lowering import Resources, Segment
from stoker.backends.cpu.streams import Streams, StreamTrial
from stoker.backends.runner import NO_PAGE, Batch, Chunk, Penalties, Reading, Readout, Sampling
from stoker.checkpoint.weight import Floats
from stoker.graph.joining import unfuse_mixed_orders
from stoker.graph.program import Program
from stoker.system.memory import Bytes

_LARGEST = np.finfo(np.float32).max
_LOGITS_BYTES = 16 << 20
_NO_SNAPSHOTS = np.empty((0, 2), np.int32)


class Sampler:
    """With `processed`, logprobs are of the distribution that was sampled; otherwise, of the model's own."""

    def __init__(self, pool: _native.ThreadPool, isa: str, processed: bool) -> None:
        self._pool, self._isa, self._processed = pool, isa, processed

    def read(self, logits: Floats, readouts: Sequence[Readout]) -> list[Reading]:
        """Overwrites `logits`."""
        tokens = [readout.choice if isinstance(readout.choice, int) else -1 for readout in readouts]
        drawn = [row for row, readout in enumerate(readouts) if isinstance(readout.choice, Sampling)]
        scored = any(readout.top is not None for readout in readouts)
        if drawn:
            in_place = len(drawn) == len(readouts) and not scored
            rows = logits if in_place else logits[drawn]
            for row, index in enumerate(drawn):
                if bias := readouts[index].bias:
                    _add(rows[row], bias)
                if penalties := readouts[index].penalties:
                    _penalise(rows[row], penalties)
                if (allowed := readouts[index].allowed) is not None:
                    _native.apply_mask(rows[row], allowed)
            settings = np.array([readouts[index].choice for index in drawn], np.float64)
            rewrite = scored and self._processed
            for index, token in zip(drawn, _native.sample(self._pool, self._isa, rows, settings, rewrite), strict=True):
                tokens[index] = token
            if rewrite:
                logits[drawn] = rows
        return self._score(logits, readouts, tokens) if scored else [Reading(token) for token in tokens]

    def _score(self, logits: Floats, readouts: Sequence[Readout], tokens: list[int]) -> list[Reading]:
        shape = len(readouts), max(readout.top or 0 for readout in readouts)
        top_tokens, top_logprobs = np.empty(shape, np.int32), np.empty(shape, np.float32)
        logprobs = _native.score(self._pool, self._isa, logits, [max(t, 0) for t in tokens], top_tokens, top_logprobs)
        readings = []
        for row, (readout, token, logprob) in enumerate(zip(readouts, tokens, logprobs, strict=True)):
            count = readout.top or 0
            pairs = zip(top_tokens[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True)
            broken = readout.top is not None and np.isnan(logprob)
            readings.append(Reading(-1 if broken else token, logprob, tuple(pair for pair in pairs if pair[0] >= 0)))
        return readings


def _penalise(logits: Floats, penalties: Penalties) -> None:
    history = penalties.history
    reply = np.array([*history.reply, *penalties.guesses], np.int32)
    reply = reply[history.first_counted(len(reply)) :]
    used, counts = np.unique(reply[reply < len(logits)], return_counts=True)
    if (penalty := penalties.repetition) != 1:
        seen = np.concatenate([history.prompt[history.prompt < len(logits)], used])
        values = logits[seen].astype(np.float64)
        penalised = np.where(values > 0, values / penalty, values * penalty)
        logits[seen] = np.where(np.isfinite(values), penalised.clip(-_LARGEST, _LARGEST), values)
    logits[used] -= (penalties.presence + penalties.frequency * counts).astype(np.float32)


def _add(logits: Floats, terms: Mapping[int, float]) -> None:
    logits[np.fromiter(terms, np.intp, len(terms))] += np.fromiter(terms.values(), np.float32, len(terms))


def head_rows(program: Program) -> int:
    return min(64, max(8, _LOGITS_BYTES // (4 * program.logits.width)))


class NativeRunner:
    """Its weights are in place, and it can run, once `resources.packer` has filled them in."""

    def __init__(
        self, program: Program, resources: Resources, max_tokens: int, processed_logprobs: bool = False
    ) -> None:
        program = program.rewrite(unfuse_mixed_orders)
        embedded, hidden, logits = program.body[0].outputs[0], program.hidden, program.logits
        self.layout, self.vocab_size = resources.cache.layout, logits.width
        self.pools, self._selects = resources.pools, hidden.wanted
        self._body = Segment(program.body, [embedded, hidden], max_tokens, resources)
        self._head = Segment(program.head, [hidden, logits], head_rows(program), resources)
        self._embedded, self._hidden = self._body.arrays[embedded], self._body.arrays[hidden]
        self._head_input, self._logits = self._head.arrays[hidden], self._head.arrays[logits]
        self._sampler = Sampler(resources.pool, resources.isa, processed_logprobs)
        self._trial = StreamTrial()

    def step(self, batch: Batch) -> list[Reading]:
        streams = self._trial.candidate
        if not streams or [len(chunk.tokens) for chunk in batch.chunks] != [1] or not batch.readouts:
            return self._step(batch)
        self._set_streams(streams)
        began = time.perf_counter()
        readings = self._step(batch)
        self._trial.record(time.perf_counter() - began)
        self._set_streams(self._trial.best)
        return readings

    def _set_streams(self, streams: Streams) -> None:
        for segment in (self._body, self._head):
            segment.plan.set_streams(*streams)

    def _step(self, batch: Batch) -> list[Reading]:
        readings: list[Reading] = []
        rows = batch.rows
        wanted = self._forward(batch.chunks, rows)
        if batch.probed:
            batch.states = self._hidden[[wanted[row] for row in batch.probed]]
        for logits in self._blocks(batch.chunks, rows[: len(batch.readouts)], wanted):
            readings += self._sampler.read(logits, batch.readouts[len(readings) : len(readings) + len(logits)])
        return readings

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        """Runs the batch, and yields the logits of `rows` in blocks. Each block overwrites the last."""
        yield from self._blocks(chunks, rows, self._forward(chunks, rows))

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        self.pools[pool].slots[target] = self.pools[pool].slots[source]

    def discard_slot(self, pool: int, slot: int) -> None:
        self.pools[pool].discard(slot)

    def read_slot(self, pool: int, slot: int) -> Bytes:
        return np.array(self.pools[pool].slots[slot])

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None:
        self.pools[pool].slots[slot] = data

    def take_profile(self) -> list[tuple[str, float]]:
        """Seconds in each operation since the last call."""
        return self._body.plan.take_profile() + [("head", time) for _, time in self._head.plan.take_profile()]

    def _blocks(self, chunks: Sequence[Chunk], rows: Sequence[int], places: Mapping[int, int]) -> Iterator[Floats]:
        adapters = [chunk.adapter for chunk in chunks for _ in chunk.tokens] if rows else []
        for first in range(0, len(rows), len(self._logits)):
            block = rows[first : first + len(self._logits)]
            self._head_input[: len(block)] = self._hidden[[places[row] for row in block]]
            run_head(self._head, [adapters[row] for row in block])
            yield self._logits[: len(block)]

    def _forward(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> dict[int, int]:
        """Returns where in the hidden states each of `rows` is."""
        wanted = list(dict.fromkeys(rows))
        tokens: list[int] = []
        described, snapshots = [], []
        width = max(self.layout.pages(chunk.position + len(chunk.tokens)) for chunk in chunks)
        tables = np.full((len(self.layout.reaches), len(chunks), width), NO_PAGE, np.int32)
        for index, chunk in enumerate(chunks):
            row = len(tokens)
            tokens += chunk.tokens
            described.append((row, len(chunk.tokens), chunk.position, chunk.state, chunk.adapter, chunk.causal))
            snapshots += [(row + position - chunk.position - 1, slot) for position, slot in chunk.snapshots]
            for group, table in enumerate(chunk.tables):
                tables[group, index, : len(table)] = table[:width]
            if chunk.embeddings is not None:
                self._embedded[row + np.flatnonzero(np.asarray(chunk.tokens) < 0)] = chunk.embeddings
        self._body.run(
            np.array(tokens, np.int32),
            np.array(described, np.int32),
            np.array(wanted, np.int32),
            tables,
            np.array(snapshots, np.int32) if snapshots else _NO_SNAPSHOTS,
            _rope_positions(chunks),
        )
        return dict(zip(wanted, range(len(wanted)) if self._selects else wanted, strict=True))


def run_head(head: Segment, adapters: Sequence[int]) -> None:
    """On its first rows, one for each of `adapters`."""
    described = np.array([(index, 1, 0, -1, adapter, 1) for index, adapter in enumerate(adapters)], np.int32)
    every = np.arange(len(adapters), dtype=np.int32)
    head.plan.run(every, described, every, np.empty((0, len(adapters), 0), np.int32), _NO_SNAPSHOTS, None)


def _rope_positions(chunks: Sequence[Chunk]) -> NDArray[np.int32] | None:
    if all(chunk.rope_positions is None for chunk in chunks):
        return None
    plain = (np.tile(np.arange(len(chunk.tokens)) + chunk.position, (3, 1)) for chunk in chunks)
    parts = [
        own if chunk.rope_positions is None else chunk.rope_positions for chunk, own in zip(chunks, plain, strict=True)
    ]
    return np.concatenate(parts, axis=1, dtype=np.int32)
