"""A program's sizes, layer by layer, from shapes alone."""

from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cache
from typing import NamedTuple

from stoker.checkpoint.weight import Weight
from stoker.graph import buffers
from stoker.graph.cache import DeviceCacheMap
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.products import Embed, HeadLinear
from stoker.graph.packing import matrix_of
from stoker.graph.program import Op, Program, Weighted
from stoker.planning import scratch as sizes
from stoker.planning.experts import ExpertSizes
from stoker.planning.hardware import Gpu


class _Layer(NamedTuple):
    weights: int
    experts: ExpertSizes
    cached: list[Op]


class Footprint:
    """As the torch back end holds the model. The native one's weights and cache are the same size."""

    def __init__(self, program: Program, kv_cache_dtype: str) -> None:
        pools = DeviceCacheMap(program, kv_cache_dtype)
        self.layout, self._program, self._abridged = pools.layout, program, _without_repeats(program)
        self._layers = [
            _Layer(_weight_bytes(ops), ExpertSizes.of(ops), [op for op in ops if op in pools.places])
            for ops in program.layers()
        ]
        self.layers, self.context, self.width = range(len(self._layers)), program.context, program.hidden.width
        table = program.projections()[0]
        self.embedding, self._head = matrix_of(table).nbytes, _weight_bytes(program.head)
        self.tied = table.weight is program.projections()[-1].weight
        self._pools, self.activations, self.slot_bytes = pools, cache(self._activations), cache(self._slot_bytes)

    def weights(self, layers: range, embed_on_host: bool = False) -> int:
        """Without routed experts."""
        first, last = self.layers[0] in layers, self.layers[-1] in layers
        embedding = first and not embed_on_host and not (self.tied and last)
        return sum(self._layers[index].weights for index in layers) + embedding * self.embedding + last * self._head

    def experts(self, layers: Iterable[int]) -> ExpertSizes:
        each = [self._layers[index].experts for index in layers]
        return ExpertSizes(tuple(n for e in each for n in e.counts), tuple(n for e in each for n in e.blob_bytes))

    def _slot_bytes(self, layers: range) -> tuple[int, ...]:
        """Those layers' part of a slot of each pool."""
        return self._pools.shares(op for index in layers for op in self._layers[index].cached)

    def _activations(
        self, gpu: Gpu | None, backend: str, tokens: int, sequences: int, dtype: str, resident: bool = True
    ) -> int:
        if backend == "native":
            return buffers.activation_bytes(self._program, tokens)
        peak = sizes.activation_bytes(self._abridged, tokens, sequences, dtype, "reference")
        if gpu is None or gpu.device == "mps":
            return peak
        # Only start-up will tell whether Triton runs.
        options = gpu.capability >= (8, 0), resident and self._program.causal
        return max(peak, sizes.activation_bytes(self._abridged, tokens, sequences, dtype, "triton", *options))


def _without_repeats(program: Program) -> Program:
    """Only for the peak on torch, which a plan asks for dozens of times: the last layer, and enough of the first."""
    *layers, last = program.layers()
    first_seen: dict[object, int] = {}
    for index, ops in enumerate(layers):
        first_seen.setdefault(tuple(map(shape_of, ops)), index)
    kept = layers[: max(first_seen.values(), default=0) + 2]
    return replace(program, body=tuple(op for ops in (*kept, last) for op in ops))


def shape_of(op: Op) -> object:
    """All that decides which kernels run it, and in how much memory."""
    weights = [each.weight for each in op.projections[:3]] if isinstance(op, Weighted) else []
    stored = tuple((each.format, each.shape, each.column_order is None) for each in weights)
    values = (getattr(op, each.name) for each in fields(op) if each.name not in ("inputs", "outputs", "projections"))
    settings = tuple(getattr(each, "shape", each) for each in values if not isinstance(each, tuple))
    return type(op), tuple(value.width for value in op.inputs + op.outputs), stored, settings


def _weight_bytes(ops: Iterable[Op]) -> int:
    held: dict[Weight, int] = {}
    for op in ops:
        held |= {each.weight: each.weight.nbytes for each in op.adapter_matrices}
        if isinstance(op, Weighted) and not isinstance(op, Embed | Experts):
            for each in op.projections:
                as_floats = 2 * each.weight.rows * each.weight.columns * isinstance(op, HeadLinear)
                held[each.weight] = max(matrix_of(each).nbytes, as_floats)
    return sum(held.values())
