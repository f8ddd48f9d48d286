"""Turning a list of operations into a native plan. `Segment._lower` names the kernel of each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.graph.buffers import assign_buffers
from stoker.graph.cache import CacheMap
from stoker.graph.ops.attention import (
    Attention,
    ChooseBlocks,
    EncoderAttention,
    Recall,
    RelativeAttention,
    SparseAttention,
)
from stoker.graph.ops.experts import Balance, Experts, Route
from stoker.graph.ops.lookup import Lookup, TokenIds
from stoker.graph.ops.positions import AddPositions, Rope, RopeAngles, ScaleByPosition
from stoker.graph.ops.products import Embed, GatedLinear, HeadLinear, Linear, LowRank, Tally
from stoker.graph.ops.recurrent import CausalConv, DeltaRule, LinearAttention, SelectiveScan
from stoker.graph.ops.rowwise import (
    Activate,
    Add,
    Arrange,
    Clamp,
    ClipLength,
    Dot,
    Gate,
    LayerNorm,
    RmsNorm,
    Scale,
    SelectWanted,
    SoftmaxMix,
    SumParts,
)
from stoker.graph.packing import ExpertStore, PackedExperts, Packer, PagedStore
from stoker.graph.program import EndLayer, Gating, Input, Op, Projection, Value
from stoker.system.memory import SlotMemory, untouched

Ints = NDArray[np.int32]
PlaceExperts = Callable[[PackedExperts, Packer], ExpertStore]
_LONGEST_DECODING_CHUNK = 33  # a token and its guesses


@dataclass(frozen=True)
class Resources:
    pool: _native.ThreadPool
    isa: str
    packer: Packer
    cache: CacheMap
    pools: Sequence[SlotMemory]
    place_experts: PlaceExperts


class Segment:
    """Operations on at most `rows` rows. `kept` values can be read or set from outside.

    They run in one native call, which is broken only where the host must read experts or a table from disk.
    """

    def __init__(self, ops: Sequence[Op], kept: Sequence[Value], rows: int, resources: Resources) -> None:
        self.plan = _native.Plan(resources.pool, resources.isa)
        self._rows, self._resources = rows, resources
        owners = assign_buffers(ops, kept)
        arrays = {owner: self._array(owner.width) for owner in set(owners.values())}
        self.arrays: Mapping[Value, Floats] = {value: arrays[owner] for value, owner in owners.items()}
        self._gathered: dict[int, Floats] = {}
        self._stops: list[
            tuple[int, Value, Callable[[Floats, Ints], None]]
        ] = []  # each takes its value's rows, and the chunks
        for op in ops:
            self._lower(op, [self.plan.buffer(self.arrays[v], v.wanted) for v in (*op.inputs, *op.outputs)])
        del self._resources

    def run(
        self, tokens: Ints, chunks: Ints, wanted: Ints, tables: Ints, snapshots: Ints, rope_positions: Ints | None
    ) -> None:
        batch = tokens, chunks, wanted, tables, snapshots, rope_positions
        first = 0
        for stop, value, read in self._stops:
            self.plan.run(*batch, first, stop)
            read(self.arrays[value][: len(wanted if value.wanted else tokens)], chunks)
            first = stop
        self.plan.run(*batch, first)

    def _array(self, width: int) -> Floats:
        return untouched(4 * self._rows * width).view(np.float32).reshape(self._rows, width)

    def _weights(self, projection: Projection) -> _native.Weights:
        return self.plan.weights(*self._resources.packer.place(projection))

    def _slots(self, op: Op) -> _native.Slots:
        pool, offset = self._resources.cache.places[op]
        return self.plan.slots(self._resources.pools[pool].slots, offset)

    def _in_stored_order(self, value: Value, x: _native.Buffer, projections: Sequence[Projection]) -> _native.Buffer:
        order = projections[0].weight.column_order
        if order is None:
            return x
        if value.width not in self._gathered:
            self._gathered[value.width] = self._array(value.width)
        gathered = self.plan.buffer(self._gathered[value.width], value.wanted)
        self.plan.gather_columns(x, order.tolist(), gathered)
        return gathered

    def _lower(self, op: Op, buffers: list[_native.Buffer]) -> None:
        plan, x, out = self.plan, buffers[0], buffers[-1]
        match op:
            case Embed():
                plan.embed(self._weights(op.projections[0]), op.scale, out)
            case TokenIds():
                plan.token_ids(op.stand_in, out)
            case Lookup():
                self._stops.append((plan.size, op.inputs[0], partial(_look_up, op, self.arrays[op.outputs[0]])))
            case HeadLinear():
                plan.head_linear(x, [self._weights(each) for each in op.projections], out)
            case Linear():
                x = self._in_stored_order(op.inputs[0], x, op.projections)
                plan.linear(x, [self._weights(each) for each in op.projections], buffers[1:])
            case GatedLinear():
                x = self._in_stored_order(op.inputs[0], x, op.projections)
                gate, up = map(self._weights, op.projections)
                plan.gated_linear(x, gate, up, op.gating.native(), out)
            case LowRank():
                pairs = [pair and _native.LowRank(*map(self._weights, pair)) for pair in op.adapters]
                plan.low_rank(x, pairs, out)
            case Route():
                plan.route(x, _router(op), out)
            case Experts():
                experts = PackedExperts(op.projections)
                store = self._resources.place_experts(experts, self._resources.packer)
                if isinstance(store, PagedStore):
                    self._stops.append((plan.size, op.inputs[1], partial(_fetch_experts, store)))
                bound = plan.expert_store(experts.parts, store.blobs, store.slots)
                tallies = None if op.tallies is None else plan.slots(op.tallies.view(np.uint8), 0)
                plan.experts(x, buffers[1], bound, op.gating.native(), op.weigh_inputs, out, tallies)
            case Tally():
                plan.tally(x, plan.slots(op.sums.view(np.uint8)[None], 0))
            case RmsNorm():
                plan.rms_norm(x, op.weight.tolist(), op.epsilon, out)
            case LayerNorm():
                plan.layer_norm(x, op.weight.tolist(), op.bias.tolist(), op.epsilon, out)
            case Activate():
                plan.activate(x, Gating(op.activation, op.limit).native(), out)
            case Scale():
                plan.scale(x, op.factors.tolist(), out)
            case Clamp():
                plan.clamp(x, op.least, op.most, out)
            case ClipLength():
                plan.clip_length(x, op.size, op.limit, out)
            case Dot():
                plan.dot(x, buffers[1], out)
            case SumParts():
                plan.sum_parts(x, out)
            case SoftmaxMix():
                plan.softmax_mix(buffers[:-1], op.query.tolist(), out)
            case Arrange():
                plan.arrange(buffers[:-1], op.order.tolist(), out)
            case AddPositions():
                table = np.require(op.table, np.float32, ["C", "W"]).view(np.uint8)
                plan.add_positions(x, plan.slots(table, 0), op.axis, out)
            case Add():
                plan.add(x, buffers[1], op.scale, out)
            case Gate():
                plan.gate(x, buffers[1], op.gating.native(), out)
            case SelectWanted():
                plan.select_wanted(x, out)
            case RopeAngles():
                plan.rope_angles(op.frequencies.tolist(), op.axes, op.scale, out)
            case Rope():
                plan.rope(x, buffers[1], op.head_size, op.interleaved, out)
            case ScaleByPosition():
                plan.scale_by_position(x, op.strength, op.period, op.shift, op.smooth, out)
            case Attention():
                self._attention(op, *buffers)
            case ChooseBlocks():
                group = self._resources.cache.places[op][0]
                plan.choose_blocks(x, buffers[1], group, self._slots(op), _native.Blocks(out, op.block))
            case EncoderAttention():
                plan.encoder_attention(x, buffers[1], buffers[2], op.head_size, op.scale, op.radius, out)
            case CausalConv():
                plan.causal_conv(x, op.taps.ravel().tolist(), _listed(op.bias), op.silu, self._slots(op), out)
            case DeltaRule():
                plan.delta_rule(_native.DeltaInputs(*buffers[:4]), buffers[4], _decay(op), self._slots(op), out)
            case SelectiveScan():
                inputs = _native.DeltaInputs(*buffers[:4])
                plan.selective_scan(inputs, _decay(op), op.skips.tolist(), self._slots(op), out)
            case EndLayer() | Input() | Recall():
                pass
            case _:
                raise ModelError(f"the native back end has no kernel for {type(op).__name__}; add --backend torch")

    def _attention(self, op: Attention, *buffers: _native.Buffer) -> None:
        (q, k, v, *more, out), cache = buffers, self._resources.cache
        seen = cache.places[op][0], op.reach.window, op.reach.chunked
        shape = _native.AttentionShape(op.head_size, op.scale, *seen, cache.type, op in cache.keepers, op.causal)
        relative, blocks = None, None
        if isinstance(op, RelativeAttention):
            relative = _native.RelativeBias(more[0], more[1], op.table.ravel().tolist())
        elif isinstance(op, SparseAttention):
            blocks = _native.Blocks(more[0], op.block)
        self.plan.attention(q, k, v, shape, _listed(op.sinks), relative, blocks, self._slots(op), out)


def _listed(values: Floats | None) -> list[float]:
    return [] if values is None else list(values.tolist())


def _router(op: Route) -> _native.Router:
    biases, groups, kept, epsilon = op.balance or Balance(np.empty(0, np.float32))
    return _native.Router(_native.Routing[op.routing], _listed(op.scales), _listed(biases), groups, kept, epsilon)


def _decay(op: LinearAttention) -> _native.Decay:
    return _native.Decay(op.key_size, op.decay_rates.tolist(), op.decay_biases.tolist())


def _fetch_experts(store: PagedStore, routes: Floats, chunks: Ints) -> None:
    chosen = routes[:, : routes.shape[1] // 2].astype(np.int32)
    store.fetch(chosen, bool(chunks[:, 1].max() <= _LONGEST_DECODING_CHUNK))


def _look_up(op: Lookup, out: Floats, ids: Floats, _: Ints) -> None:
    out[: len(ids)] = op.read(ids)
