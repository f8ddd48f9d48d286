"""Short steps as CUDA graphs: one chain of them for each size of batch, cut where the host must take part."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from stoker.backends.torch.batches import Bounds, Description, StepInputs
from stoker.backends.torch.device import Device, Parcel
from stoker.backends.torch.lowering import Instruction, execute
from stoker.graph.limits import GraphShape
from stoker.graph.program import Value

Launches = Callable[[], object]
Recorder = Callable[[Launches], Launches]
"""Calls its argument, whose launches it may only record, and returns what replays them. Recordings share memory."""


class CudaRecorder:
    """For the current device. `torch.cuda.graph` would use one stream for all devices, and wait before each piece."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # the allocator cannot make room during a capture
        self._device, self._pool = torch.cuda.current_device(), torch.cuda.graph_pool_handle()

    def __call__(self, work: Launches) -> Launches:
        graph, stream, collects = torch.cuda.CUDAGraph(), _capture_stream(self._device), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream())
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.cuda.stream(stream):
                # cuBLAS keeps a workspace for each thread and stream, which must not come from the graphs' pool.
                torch.cuda.current_blas_handle()
                # Other threads may pin memory or watch collectives meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    with suppress(RuntimeError):
                        self._end(graph)
                    raise
                self._end(graph)
        finally:
            if collects:
                gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator would believe that the capture goes on, and never again give memory back.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device, self._pool)
            raise


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graphs:
    """Whatever enters or leaves a graph passes through buffers that all graphs share.

    So no graph keeps a tensor, and together they take no more memory than the largest.
    """

    def __init__(
        self, body: Sequence[Instruction], result: Value, bounds: Bounds, device: Device, record: Recorder
    ) -> None:
        self._body, self._result, self._bounds, self._device, self._record = body, result, bounds, device, record
        self._suppliers = [each.supplier for each in body if each.supplier]
        self._pages, self._most_rows = bounds.layout.pages(bounds.context), bounds.graph_shapes[-1].rows
        table_words = len(bounds.layout.reaches) * bounds.sequences * self._pages
        words = Description([], [], bounds, bounds.graph_shapes[-1]).parcel.size + table_words
        self._words = device.empty([words], torch.int32).zero_()
        self._embeddings = device.empty([self._most_rows, bounds.width], torch.float32).zero_()
        self._buffers: dict[tuple[int, int, torch.dtype], Tensor] = {}
        self._chains: dict[tuple[int, ...], tuple[list[Launches], StepInputs, Tensor]] = {}

    def __contains__(self, shape: GraphShape) -> bool:
        return self._key(shape) in self._chains

    def prepare(self, shape: GraphShape) -> bool:
        """Captures the graphs for this step, on padding alone. Returns false if they were there already."""
        if (key := self._key(shape)) in self._chains:
            return False
        nothing = Description([], [], self._bounds, shape)
        self._device.write(nothing.parcel, self._words)
        *fields, tables = nothing.parcel.open(self._words)
        # Tables cross only as wide as they are in use, and no kernel reads further.
        tables = tables.as_strided((self._pages, *tables.shape[1:]), tables.stride())
        step = nothing.step(fields, tables, self._embeddings[: shape.rows])
        self._chain(step, _rehearse)  # kernels are compiled and buffers made outside any capture
        chain, result = self._chain(step, self._record)
        self._chains[key] = chain, step, result
        return True

    def run(
        self, described: Description, shape: GraphShape, feed: Callable[[StepInputs], None]
    ) -> tuple[StepInputs, Tensor]:
        """`feed` may change the step's tokens. The result lasts until the next run."""
        chain, step, result = self._chains[self._key(shape)]
        self._device.write(described.parcel, self._words)
        feed(step)
        if described.embeddings is not None:
            self._device.write(Parcel([described.embeddings]), self._embeddings.view(torch.int32).view(-1))
        for work in chain:
            work()
        return step, result

    def close(self) -> None:
        """Chains refer back to this object, so their memory would otherwise wait for the garbage collector."""
        self._chains.clear()

    def _key(self, shape: GraphShape) -> tuple[int, ...]:
        return *shape, *[each.capturable for each in self._suppliers]

    def _pieces(self) -> Iterator[tuple[Sequence[Instruction], Instruction | None]]:
        """Instructions to capture, and the one after them that cannot be."""
        start = 0
        for index, each in enumerate(self._body):
            if each.supplier and not each.supplier.capturable:
                yield self._body[start:index], each
                start = index + 1
        yield self._body[start:], None

    def _chain(self, step: StepInputs, record: Recorder) -> tuple[list[Launches], Tensor]:
        chain: list[Launches] = []
        values: dict[Value, Tensor] = {}
        arriving: dict[Value, Tensor] = {}

        def piece(captured: Sequence[Instruction], leaving: Sequence[Value], left: list[Tensor]) -> None:
            values.update((value, buffer.clone()) for value, buffer in arriving.items())
            execute(captured, step, values)
            left += (self._hold(place, values[value]) for place, value in enumerate(leaving))

        def between(instruction: Instruction, inputs: Sequence[Tensor]) -> Tensor:
            return self._hold(-1, instruction.compute(step, *inputs)[0])

        for captured, apart in self._pieces():
            left: list[Tensor] = []
            chain.append(record(partial(piece, captured, apart.inputs if apart else [self._result], left)))
            chain[-1]()
            if apart:
                chain.append(partial(between, apart, left))
                arriving = {apart.outputs[0]: between(apart, left)}
                for value in apart.frees:
                    values.pop(value, None)
        values.clear()
        return chain, left[0]

    def _hold(self, place: int, tensor: Tensor) -> Tensor:
        key = place, tensor.shape[1], tensor.dtype
        if key not in self._buffers:
            self._buffers[key] = self._device.empty((self._most_rows, tensor.shape[1]), tensor.dtype)
        return self._buffers[key][: len(tensor)].copy_(tensor)


def _rehearse(work: Launches) -> Launches:
    work()
    return lambda: None
