"""Runs batches on one device: the body, eagerly or as graphs, then the head and sampling on a few rows at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from stoker.backends.native.lowering import unfuse_mixed_orders
from stoker.backends.program import Program, Value
from stoker.backends.runner import Batch, Chunk, Reading
from stoker.backends.torch.batches import Bounds, Description, Step
from stoker.backends.torch.device import Parcel, is_out_of_memory
from stoker.backends.torch.graphs import Graphs
from stoker.backends.torch.limits import GraphShape, head_rows
from stoker.backends.torch.lowering import DeviceResources, Lowering, execute
from stoker.backends.torch.recorder import Recorder
from stoker.backends.torch.sampling import DeviceSampler
from stoker.backends.torch.schedule import wide_values
from stoker.checkpoint.weight import Floats

log = logging.getLogger("stoker")


class TorchRunner:
    """It can run once `resources.uploader` has filled in its weights. Without `new_recorder`, there are no graphs.

    `captures` counts the steps that had to capture a graph first.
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
        self.device, self.has_head, self.captures = resources.device, bool(program.head), 0
        self.head_rows = head_rows(self.vocab_size, bounds.sequences) if program.head else bounds.rows
        self._pools, self._hidden, self._logits = resources.pools, program.hidden, program.logits
        lowering = Lowering(resources, wide_values(program, str(resources.dtype).removeprefix("torch.")))
        self._body, self._head = lowering.lower(program.body, self._hidden), lowering.lower(program.head, self._logits)
        self._sampler = DeviceSampler(self.device, processed_logprobs)
        self._new_recorder, self._in_lockstep = new_recorder, bool(resources.handlers)
        self.graph_shapes = bounds.graph_shapes if new_recorder else []
        self._graphs: Graphs | None = None

    def step(self, batch: Batch) -> list[Reading]:
        readouts, count = batch.readouts, self.head_rows
        top = max((each.top for each in readouts if each.top is not None), default=None)
        with self.device.at_work():
            blocks, states = self._blocks(batch.chunks, batch.rows, len(readouts))
            results = [
                self._sampler.launch(block(), readouts[index * count : (index + 1) * count], top)
                for index, block in enumerate(blocks)
            ]
            if states is not None:
                batch.states = self.device.fetch(states.float())
            if results:
                return self._sampler.collect(results, readouts)
            self.device.synchronize()  # so that a failure, and the time taken, belong to this step
            return []

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        """Runs the batch, and yields the logits of `rows` in blocks."""
        with self.device.at_work():
            blocks, _ = self._blocks(chunks, rows, len(rows))
        for block in blocks:
            with self.device.at_work():
                logits = self.device.fetch(block())
            yield logits

    def run_body(self, chunks: Sequence[Chunk], wanted: Sequence[int]) -> None:
        """Eagerly, and with no head."""
        with self.device.at_work():
            self._eagerly(chunks, wanted)

    def capture(self, shape: GraphShape) -> None:
        with self.device.at_work():
            self._graphs_for(shape)

    def graph_shape(self, chunks: Sequence[Chunk]) -> GraphShape | None:
        """That of the graph that would run them, if any would."""
        counts = [len(chunk.tokens) for chunk in chunks]
        rows, most = sum(counts), max(counts)
        return next((shape for shape in self.graph_shapes if shape.rows >= rows and shape.run_tokens >= most), None)

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.close()
        self._graphs = None

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        with self.device.at_work():
            self._pools[pool][target].copy_(self._pools[pool][source])

    def discard_slot(self, pool: int, slot: int) -> None:
        """A device's pools are of a fixed size."""

    def _blocks(
        self, chunks: Sequence[Chunk], rows: Sequence[int], headed: int
    ) -> tuple[list[Callable[[], Tensor]], Tensor | None]:
        """Starts the body. Each block runs the head on some of the first `headed` rows. The others give states."""
        wanted, places = list(dict.fromkeys(rows)), rows
        if (shape := self.graph_shape(chunks)) and (graphs := self._graphs_for(shape)):
            step, hidden = graphs.run(Description(chunks, wanted, self.bounds, shape.rows), shape)
        else:
            step, hidden = self._eagerly(chunks, wanted)
            if self._hidden.wanted:
                place_of = {row: index for index, row in enumerate(wanted)}
                places = [place_of[row] for row in rows]
        if not rows:
            return [], None
        sent = self.device.send(Parcel([np.array(places, np.int32), np.array(rows, np.int32)]))

        def block(own_places: Tensor, own_rows: Tensor) -> Callable[[], Tensor]:
            def head() -> Tensor:
                values = {self._hidden: hidden.index_select(0, own_places)}
                execute(self._head, replace(step, wanted=own_rows), values)
                return values[self._logits]

            return head

        blocks = list(map(block, *(each[:headed].split(self.head_rows) for each in sent))) if headed else []
        return blocks, hidden.index_select(0, sent[0][headed:]) if headed < len(rows) else None

    def _eagerly(self, chunks: Sequence[Chunk], wanted: Sequence[int]) -> tuple[Step, Tensor]:
        step = Description(chunks, wanted, self.bounds).send(self.device)
        values: dict[Value, Tensor] = {}
        execute(self._body, step, values)
        return step, values[self._hidden]

    def _graphs_for(self, shape: GraphShape) -> Graphs | None:
        if not self._new_recorder:
            return None
        try:
            if not self._graphs:
                self._graphs = Graphs(self._body, self._hidden, self.bounds, self.device, self._new_recorder())
            self.captures += self._graphs.prepare(shape)
        except Exception as error:
            self.drop_graphs()  # a pool that has seen a failed capture is not fit for another
            self.device.synchronize()
            if not isinstance(error, RuntimeError) or is_out_of_memory(error) or self._in_lockstep:
                raise
            cause = str(error).partition("\n")[0]
            log.warning(
                "A CUDA graph could not be captured on %s, so decoding will be slower: %s", self.device.place, cause
            )
            self._new_recorder, self.graph_shapes = None, []
        return self._graphs
