"""Runs batches on one device: the body, eagerly or as graphs, then the head and sampling on a few rows at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.runner import Batch, Chunk, Reading, Wait
from stoker.backends.torch.batches import Bounds, Description, StepInputs
from stoker.backends.torch.device import Parcel, is_out_of_memory
from stoker.backends.torch.graphs import Graphs, Recorder
from stoker.backends.torch.lowering import DeviceResources, Lowering, execute
from stoker.backends.torch.sampling import DeviceSampler, Drawn
from stoker.checkpoint.weight import Floats
from stoker.graph.joining import unfuse_mixed_orders
from stoker.graph.limits import GraphShape, counted_replies, head_rows
from stoker.graph.ops.products import LowRank
from stoker.graph.program import Program, Value
from stoker.graph.schedule import wide_values
from stoker.system.memory import Bytes

log = logging.getLogger("stoker")


class _Forward(NamedTuple):
    """A body that has been started. `places` has each wanted row's place in `hidden`, unless that has every row."""

    step: StepInputs
    hidden: Tensor
    places: dict[int, int] | None


class TorchRunner:
    """It can run once `resources.uploader` has filled in its weights. Without `new_recorder`, there are no graphs.

    A step whose graph is missing captures it if `may_capture`, and is counted in `captures`.
    """

    def __init__(
        self,
        program: Program,
        resources: DeviceResources,
        bounds: Bounds,
        processed_logprobs: bool = False,
        new_recorder: Callable[[], Recorder] | None = None,
    ) -> None:
        program = program.rewrite(unfuse_mixed_orders)
        self.layout, self.vocab_size, self.bounds = bounds.layout, program.logits.width, bounds
        self.device, self.has_head, self.captures, self.may_capture = resources.device, bool(program.head), 0, True
        self.head_rows = head_rows(self.vocab_size, bounds.sequences) if program.head else bounds.rows
        self.pools, self._hidden, self._logits = resources.pools, program.hidden, program.logits
        lowering = Lowering(resources, wide_values(program, str(resources.dtype).removeprefix("torch.")))
        self._body, self._head = lowering.lower(program.body, self._hidden), lowering.lower(program.head, self._logits)
        self._adapts_head = any(isinstance(op, LowRank) for op in program.head)
        replies = counted_replies(self.vocab_size, bounds.sequences) if program.head else 1
        self._sampler = DeviceSampler(self.device, resources.kernels, self.vocab_size, replies, processed_logprobs)
        self._new_recorder, self.in_lockstep = new_recorder, bool(resources.handlers)
        self.graph_shapes = bounds.graph_shapes if new_recorder else []
        self._graphs: Graphs | None = None
        self._drawn: Tensor | None = None  # the last batch's tokens

    def step(self, batch: Batch) -> list[Reading]:
        return self.start(batch.chunks, batch.rows)(batch)()

    def start(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Callable[[Batch], Wait]:
        with self.device.at_work():
            return partial(self._read, self._forward(chunks, rows))

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        """Runs the batch, and yields the logits of `rows` in blocks."""
        with self.device.at_work():
            forward = self._forward(chunks, rows)
        for first in range(0, len(rows), self.head_rows):
            with self.device.at_work():
                logits = self.device.fetch(self._run_head(forward, rows[first : first + self.head_rows]))
            yield logits

    def run_body(self, chunks: Sequence[Chunk], shape: GraphShape | None = None, *, replay: bool = False) -> Tensor:
        """Every row's hidden state, padded to a `shape` if there is one. It runs eagerly unless it is to `replay`."""
        described = Description(chunks, range(sum(len(chunk.tokens) for chunk in chunks)), self.bounds, shape)
        with self.device.at_work():
            if replay and shape and self._graphs:
                return self._graphs.run(described, shape, lambda _: None)[1]
            return self._eagerly(described)[1]

    def run_eagerly(self, chunks: Sequence[Chunk]) -> None:
        """With no graph, and the head on as many rows as it takes at once."""
        rows = range(sum(len(chunk.tokens) for chunk in chunks))
        with self.device.at_work():
            forward = _Forward(*self._eagerly(Description(chunks, rows, self.bounds)), None)
            self._run_head(forward, rows[: self.head_rows])

    def capture(self, shape: GraphShape) -> None:
        if not self._new_recorder:
            return
        with self.device.at_work():
            try:
                if not self._graphs:
                    self._graphs = Graphs(self._body, self._hidden, self.bounds, self.device, self._new_recorder())
                self.captures += self._graphs.prepare(shape)
            except Exception as error:
                self.drop_graphs()  # a pool that has seen a failed capture is not fit for another
                self.device.synchronize()
                if not isinstance(error, RuntimeError) or is_out_of_memory(error) or self.in_lockstep:
                    raise
                cause = str(error).partition("\n")[0]
                text = "A CUDA graph could not be captured on %s, so decoding will be slower: %s"
                log.warning(text, self.device.place, cause)
                self.turn_graphs_off()

    def graph_shape(self, chunks: Sequence[Chunk]) -> GraphShape | None:
        """That of the graph that would run them, if any would."""
        counts = [len(chunk.tokens) for chunk in chunks]
        rows, most = sum(counts), max(counts)
        if len(chunks) > self.bounds.sequences:
            return None
        return next((shape for shape in self.graph_shapes if shape.rows >= rows and shape.run_tokens >= most), None)

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.close()
        self._graphs = None

    def turn_graphs_off(self) -> None:
        self.drop_graphs()
        self._new_recorder, self.graph_shapes = None, []

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        with self.device.at_work():
            self.pools[pool][target].copy_(self.pools[pool][source])

    def discard_slot(self, pool: int, slot: int) -> None:
        """A device's pools are of a fixed size."""

    def read_slot(self, pool: int, slot: int) -> Bytes:
        with self.device.at_work():
            return np.array(self.device.fetch(self.pools[pool][slot]))

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None:
        with self.device.at_work():
            self.pools[pool][slot].copy_(torch.from_numpy(data))

    def _forward(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> _Forward:
        shape = self.graph_shape(chunks)
        if shape and self.may_capture and not (self._graphs and shape in self._graphs):
            self.capture(shape)
        if shape and self._graphs and shape in self._graphs:
            described = Description(chunks, rows, self.bounds, shape)
            return _Forward(*self._graphs.run(described, shape, partial(self._feed, described)), None)
        wanted = list(dict.fromkeys(rows))
        places = {row: index for index, row in enumerate(wanted)} if self._hidden.wanted else None
        return _Forward(*self._eagerly(Description(chunks, wanted, self.bounds)), places)

    def _eagerly(self, described: Description) -> tuple[StepInputs, Tensor]:
        step, values = described.send(self.device), dict[Value, Tensor]()
        self._feed(described, step)
        execute(self._body, step, values)
        return step, values[self._hidden]

    def _feed(self, described: Description, step: StepInputs) -> None:
        """Puts tokens that the host has not yet seen in their rows, which hold zeros."""
        if described.fed:
            assert self._drawn is not None
            rows, readouts = self.device.send(described.fed)
            step.batch.tokens.index_add_(0, rows, self._drawn.index_select(0, readouts))

    def _read(self, forward: _Forward, batch: Batch) -> Wait:
        readouts, count = batch.readouts, self.head_rows
        top = max((each.top for each in readouts if each.top is not None), default=None)
        with self.device.at_work():
            blocks = [
                self._sampler.launch(self._run_head(forward, [each.row for each in block]), block, top)
                for block in (readouts[first : first + count] for first in range(0, len(readouts), count))
            ]
            drawn = Drawn.join(blocks) if blocks else None
            readings = self._sampler.collect(drawn, readouts) if drawn else None
            probed = self._pick(forward, batch.probed)(forward.hidden) if batch.probed else None
            states = None if probed is None else self.device.download(probed.to(torch.float32, copy=True))
            # So that a failure, and the time taken, belong to this step.
            self._drawn, done = drawn.tokens if drawn else None, None if readings or states else self.device.mark()

        def wait() -> list[Reading]:
            with self.device.at_work():
                if done:
                    done()
                batch.states = states() if states else None
                return readings() if readings else []

        return wait

    def _run_head(self, forward: _Forward, rows: Sequence[int]) -> Tensor:
        pick, step = self._pick(forward, rows), forward.step
        values = {self._hidden: pick(forward.hidden)}
        if not self.has_head:
            return values[self._hidden].clone()
        execute(self._head, replace(step, wanted=pick(step.wanted)) if self._adapts_head else step, values)
        return values[self._logits]

    def _pick(self, forward: _Forward, rows: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """Takes those rows of the hidden states. Neighbours need no launch."""
        places = list(rows) if forward.places is None else [forward.places[row] for row in rows]
        if places == list(range(places[0], places[0] + len(places))):
            return lambda x: x[places[0] : places[0] + len(places)]
        [sent] = self.device.send(Parcel([np.array(places, np.int32)]))
        return lambda x: x.index_select(0, sent)
