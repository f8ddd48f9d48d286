"""Turning a list of operations into calls of kernels. `Lowering._compute` names the kernel of each.

Plain PyTorch is enough for a kernel. Only those that are also written in Triton go through `Kernels`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch import encoder
from stoker.backends.torch.batches import StepInputs
from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import DeviceBatch, Handler, Kernels, Norm, Pages, RoutedExperts
from stoker.backends.torch.reference import attention as reference
from stoker.backends.torch.reference import biases, rowwise
from stoker.backends.torch.weights import DeviceExperts, Uploader
from stoker.errors import ConfigError, ModelError
from stoker.graph import fusion
from stoker.graph.cache import DeviceCacheMap
from stoker.graph.joining import joinable, joined
from stoker.graph.ops.attention import (
    Attention,
    BiasedAttention,
    ChooseBlocks,
    EncoderAttention,
    Recall,
    RelativeAttention,
    SparseAttention,
)
from stoker.graph.ops.experts import Experts, Route
from stoker.graph.ops.lookup import Lookup, TokenIds
from stoker.graph.ops.positions import AddPositions, Rope, RopeAngles, ScaleByPosition
from stoker.graph.ops.products import Embed, GatedLinear, HeadLinear, Linear, LowRank, Tally, is_dense
from stoker.graph.ops.ranks import OwnRoutes, Spread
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
from stoker.graph.program import Op, Program, Projection, Recurrent, Value, Weighted
from stoker.graph.schedule import KernelCall, schedule

Compute = Callable[..., Sequence[Tensor]]
"""From the step and a task's inputs, its outputs."""


class Capturable(Protocol):
    @property
    def capturable(self) -> bool: ...


@dataclass(frozen=True)
class DeviceResources:
    """`place_experts` gives the layers whose experts are not all on the device."""

    device: Device
    kernels: Kernels
    dtype: torch.dtype
    uploader: Uploader
    cache: DeviceCacheMap
    pools: Sequence[Tensor]  # uint8, [slot, byte]
    place_experts: Callable[[Experts], RoutedExperts] | None = None
    handlers: Mapping[type[Op], Handler] = field(default_factory=dict)


class Instruction(NamedTuple):
    """If it has a `supplier`, that says whether it can be in this step's graph."""

    compute: Compute
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    frees: tuple[Value, ...]
    supplier: Capturable | None


def outside_graphs(traced: Program) -> list[str]:
    """The operations that keep a program out of CUDA graphs: plain PyTorch finds its cache by `host_runs`."""
    caching = (op for op in traced.body if isinstance(op, Recurrent | BiasedAttention))
    return sorted({type(op).__name__ for op in caching if not isinstance(op, CausalConv | LinearAttention)})


def execute(instructions: Sequence[Instruction], step: StepInputs, values: dict[Value, Tensor]) -> None:
    for compute, inputs, outputs, frees, _ in instructions:
        values.update(zip(outputs, compute(step, *[values[each] for each in inputs]), strict=True))
        for each in frees:
            del values[each]


class Lowering:
    """`wide` are the values that are fp32."""

    def __init__(self, resources: DeviceResources, wide: set[Value]) -> None:
        self._resources, self._wide = resources, wide

    def lower(self, ops: Sequence[Op], kept: Value) -> list[Instruction]:
        instructions = []
        for task in schedule(ops, kept):
            compute, supplier = self._supplied(task.op) or (self._compute(task), None)
            instructions.append(Instruction(compute, task.inputs, task.outputs, task.frees, supplier))
        return instructions

    def _supplied(self, op: Op) -> tuple[Compute, Capturable] | None:
        own = self._resources
        if handler := own.handlers.get(type(op)):
            return lambda _, *inputs: (handler.run(op, *inputs),), handler
        if isinstance(op, Experts) and op.tallies is None:
            experts = own.place_experts(op) if own.place_experts else DeviceExperts(op, own.uploader, own.kernels)
            return lambda _, *inputs: (experts(*inputs),), experts
        if isinstance(op, Lookup):
            on_host = Handler(lambda ids: torch.from_numpy(op.read(own.device.fetch(ids))).to(ids.device))
            return lambda _, ids: (on_host.run(ids),), on_host
        return None

    def _compute(self, task: KernelCall) -> Compute:
        op, kernels, constant = task.op, self._resources.kernels, self._resources.device.constant
        match op:
            case Recall():
                return self._recall(op)
            case Embed():
                return self._embed(op)
            case TokenIds(stand_in=stand_in):
                return lambda step: (
                    step.batch.tokens.masked_fill(step.batch.tokens < 0, stand_in).float().add_(1)[:, None],
                )
            case HeadLinear():
                return self._head_linear(op)
            case Linear():
                return self._linear(op)
            case GatedLinear():
                return self._gated_linear(op)
            case LowRank():
                return self._low_rank(op)
            case Route():
                return self._route(op, task.outputs[0].width)
            case OwnRoutes(experts=own):
                return lambda _, chosen, shares: (_renumbered(chosen, own), shares)
            case Spread():
                places, width = constant(op.places, torch.int64), op.outputs[0].width
                return lambda _, x: (x.new_zeros(len(x), width).index_copy_(1, places, x),)
            case fusion.AddNorm(scale=scale, epsilon=epsilon):
                weight = constant(op.weight)
                return lambda _, a, b: kernels.add_rms_norm(a.float(), b, scale, weight, epsilon)
            case fusion.GatedNorm(gating=gating):
                norm = Norm(constant(op.weight), op.epsilon)
                return lambda _, gates, x: (kernels.gated_norm(gates, x, norm, gating),)
            case fusion.RopeNorm(interleaved=interleaved):
                norm, size = Norm(constant(op.weight), op.epsilon), len(op.weight)
                return lambda _, x, angles: (kernels.rope(x, angles, size, interleaved, norm),)
            case RmsNorm(epsilon=epsilon):
                weight = constant(op.weight)
                return lambda _, x: (kernels.rms_norm(x, weight, epsilon),)
            case LayerNorm(epsilon=epsilon):
                weight, bias = constant(op.weight), constant(op.bias)
                return lambda _, x: (encoder.layer_norm(x, weight, bias, epsilon),)
            case Activate(activation=activation, limit=limit):
                return lambda _, x: (rowwise.activate(x, activation, limit),)
            case Scale():
                factors = constant(op.factors)
                return lambda _, x: ((x * factors).to(x.dtype),)
            case Clamp(least=least, most=most):
                return lambda _, x: (x.clamp(least, most),)
            case ClipLength(size=size, limit=limit):
                return lambda _, x: (rowwise.clip_length(x, size, limit),)
            case Dot(outputs=[out]):
                return lambda _, a, b: ((a.float() * b).view(len(a), out.width, -1).sum(2),)
            case SumParts(outputs=[out]):
                return lambda _, x: (x.unflatten(1, (-1, out.width)).sum(1),)
            case SoftmaxMix():
                query = constant(op.query)
                return lambda _, *inputs: (rowwise.softmax_mix(inputs, query),)
            case Arrange():
                order = constant(op.order, torch.int32)
                return lambda _, x, *more: (
                    (torch.cat([x, *more], 1) if more else x).index_select(1, order).to(x.dtype),
                )
            case AddPositions(axis=axis):
                table = constant(op.table)
                return lambda step, x: (encoder.add_positions(x, table, step.batch.rope_positions[axis]),)
            case EncoderAttention(head_size=size, scale=scale, radius=radius):
                return lambda step, q, k, v: (encoder.attention(step.batch, q, k, v, size, scale, radius),)
            case Add(scale=scale):
                return lambda _, a, b: (torch.add(a.float(), b, alpha=scale),)
            case Gate(gating=gating):
                return lambda _, gates, x: (kernels.gate(gates, x, gating),)
            case SelectWanted():
                return lambda step, x: (x.index_select(0, step.wanted),)
            case RopeAngles(scale=scale):
                frequencies, axes = constant(op.frequencies), constant(np.array(op.axes), torch.int32)
                return lambda step: (_angles(step.batch.rope_positions.T.index_select(1, axes) * frequencies, scale),)
            case Rope(head_size=size, interleaved=interleaved):
                return lambda _, x, angles: (kernels.rope(x, angles, size, interleaved),)
            case ScaleByPosition():
                return lambda step, x: (_scale_by_position(x, step.batch.positions, op),)
            case BiasedAttention():
                return self._biased_attention(op)
            case Attention():
                return self._attention(op)
            case ChooseBlocks(outputs=[out]):
                keys = self._cached(op, op.device_page_bytes(4) // 4, torch.float32).unflatten(1, (-1, op.keys.width))
                group = self._resources.cache.places[op][0]
                return lambda step, q, k: (biases.choose_blocks(step.batch, q, k, keys, group, out.width),)
            case fusion.Convolutions():
                return self._convolutions(op)
            case DeltaRule():
                terms = op.key_size, constant(op.decay_rates), constant(op.decay_biases), self._states(op)
                return lambda step, *inputs: (kernels.delta_rule(step.batch, inputs, *terms),)
            case SelectiveScan():
                terms = op.key_size, constant(op.decay_rates), constant(op.decay_biases), self._states(op)
                skips = constant(op.skips.repeat(op.outputs[0].width // len(op.skips)))
                return lambda step, *inputs: (
                    kernels.selective_scan(step.batch, inputs, *terms).addcmul_(inputs[2], skips),
                )
            case Tally() | Experts():
                raise ConfigError("calibration runs only on the native back end; add --device cpu")
        raise ModelError(f"the torch back end has no kernel for {type(op).__name__}")

    def _embed(self, op: Embed) -> Compute:
        device, kernels, scale = self._resources.device, self._resources.kernels, op.scale
        table = self._resources.uploader.place(op.projections[0])

        def embed(step: StepInputs) -> Sequence[Tensor]:
            out = step.embeddings
            if out is None:
                out = device.empty((len(step.batch.tokens), op.outputs[0].width), torch.float32)
            kernels.embed(step.batch, table, scale, out)
            return (out,)

        return embed

    def _linear(self, op: Linear) -> Compute:
        kernels, take, wide = self._resources.kernels, self._input(op), [value in self._wide for value in op.outputs]
        products = [
            (self._resources.uploader.place(joined([op.projections[i] for i in group])), wide[group[0]], group)
            for group in joinable(op.projections, wide)
        ]
        widths = [value.width for value in op.outputs]

        def linear(_: StepInputs, x: Tensor) -> Sequence[Tensor]:
            x, outputs = take(x), dict[int, Tensor]()
            for weights, fp32, group in products:
                out = kernels.linear(x, weights, fp32)
                parts = out.split_with_sizes([widths[index] for index in group], 1) if len(group) > 1 else [out]
                outputs.update(zip(group, parts, strict=True))
            return [outputs[index] for index in range(len(widths))]

        return linear

    def _gated_linear(self, op: GatedLinear) -> Compute:
        own, take, gating = self._resources, self._input(op), op.gating
        if any(is_dense(each.weight, own.dtype.itemsize) for each in op.projections):
            linear = self._linear(op.unfused()[0])

            def gated(step: StepInputs, x: Tensor) -> Sequence[Tensor]:
                gates, ups = linear(step, x)
                return (own.kernels.gate(gates, ups, gating),)

            return gated
        gate, up = map(own.uploader.place_packed, op.projections)
        return lambda _, x: (own.kernels.gated_linear(take(x), gate, up, gating),)

    def _head_linear(self, op: HeadLinear) -> Compute:
        dtype = self._resources.dtype
        stack = self._resources.device.constant(np.stack([each.weight.floats().T for each in op.projections]), dtype)
        return lambda _, x: (
            (x.to(dtype).unflatten(1, (len(stack), -1)).transpose(0, 1) @ stack).transpose(0, 1).flatten(1),
        )

    def _route(self, op: Route, count: int) -> Compute:
        kernels, constant, balance = self._resources.kernels, self._resources.device.constant, op.balance
        terms, scales = balance and constant(balance.biases), None if op.scales is None else constant(op.scales)

        def route(step: StepInputs, logits: Tensor) -> Sequence[Tensor]:
            if balance and terms is not None:
                scores = logits.float().sigmoid()
                biased = _best_groups(scores + terms, balance.groups, balance.kept_groups)
                chosen, _ = kernels.route(biased, count, op.routing)
                shares = scores.gather(1, chosen.long())
                if balance.epsilon is not None:
                    shares /= shares.sum(1, keepdim=True) + balance.epsilon
            else:
                chosen, shares = kernels.route(logits, count, op.routing)
            if scales is not None:
                shares *= scales.index_select(0, chosen.flatten()).view_as(shares)
            return chosen if step.padding is None else chosen | step.padding, shares

        return route

    def _attention(self, op: Attention) -> Compute:
        """A layer that shares its keys stores them again, which changes nothing."""
        kernels, pages = self._resources.kernels, self._pages(op)
        terms = pages, op.scale, op.reach, None if op.sinks is None else self._resources.device.constant(op.sinks)

        def attention(step: StepInputs, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
            if wanted := op.outputs[0].wanted:
                q = q.new_zeros(len(k), q.shape[1]).index_copy_(0, step.wanted.long(), q)
            out = kernels.attention(
                _causal(step.batch) if op.causal else step.batch, q, k.to(q.dtype), v.to(q.dtype), *terms
            )
            return (out.index_select(0, step.wanted) if wanted else out,)

        return attention

    def _recall(self, op: Recall) -> Compute:
        """Those at each row's own position, which attention then stores again."""
        pages, size = self._pages(op.keeper), self._resources.cache.layout.page_tokens

        def recall(step: StepInputs) -> Sequence[Tensor]:
            positions = step.batch.positions.long()
            own = step.batch.tables[pages.group][step.batch.owners.long(), positions // size].long()
            return [each[own, :, positions % size].flatten(1) for each in (pages.keys, pages.values)]

        return recall

    def _biased_attention(self, op: BiasedAttention) -> Compute:
        terms = self._pages(op), op.scale, op.reach
        table = self._resources.device.constant(op.table) if isinstance(op, RelativeAttention) else None

        def attention(step: StepInputs, q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Sequence[Tensor]:
            if isinstance(op, SparseAttention):
                sinks, bias = None, biases.only_blocks(step.batch, more[0], op.block)
            else:
                assert table is not None
                sinks, bias = more[1], biases.by_distance(step.batch, more[0], table)
            return (reference.attention(_causal(step.batch), q, k, v, *terms, sinks, bias),)

        return attention

    def _input(self, op: Weighted) -> Callable[[Tensor], Tensor]:
        """Puts activations in the weights' type and order of columns."""
        dtype, order = self._resources.dtype, op.projections[0].weight.column_order
        if order is None:
            return lambda x: x if x.dtype == dtype else x.to(dtype)
        columns = self._resources.device.constant(order, torch.int32)
        return lambda x: x.index_select(1, columns).to(dtype)

    def _convolutions(self, op: fusion.Convolutions) -> Compute:
        kernels, constant = self._resources.kernels, self._resources.device.constant
        taps, states = constant(op.taps), self._cached(op.parts[0], op.state_floats, torch.float32)
        widths, norm, head_size = [value.width for value in op.outputs], None, 0
        bias, silu = None if op.bias is None else constant(op.bias), op.parts[0].silu
        if op.norms:
            weights = [np.resize(each.weight, each.inputs[0].width) for each in op.norms]
            norm, head_size = Norm(constant(np.concatenate(weights)), op.norms[0].epsilon), len(op.norms[0].weight)

        def convolutions(step: StepInputs, *parts: Tensor) -> Sequence[Tensor]:
            out = kernels.causal_conv(step.batch, _side_by_side(parts), taps, states, norm, head_size, bias, silu)
            return out.split_with_sizes(widths, 1)

        return convolutions

    def _low_rank(self, op: LowRank) -> Compute:
        """All the adapters as one pair of matrices. A row keeps only its own adapter's ranks."""
        constant, dtype, wanted = self._resources.device.constant, self._resources.dtype, op.inputs[0].wanted
        pairs: dict[int, tuple[Projection, Projection]] = {i: pair for i, pair in enumerate(op.adapters) if pair}
        downs = constant(np.concatenate([down.weight.floats() for down, _ in pairs.values()]).T, dtype)
        ups = constant(np.concatenate([up.weight.floats().T for _, up in pairs.values()]), dtype)
        owners = constant(np.repeat(list(pairs), [down.weight.rows for down, _ in pairs.values()]), torch.int32)

        def low_rank(step: StepInputs, x: Tensor, out: Tensor) -> Sequence[Tensor]:
            if step.adapters is not None:
                adapters = step.adapters.index_select(0, step.wanted) if wanted else step.adapters
                out += (x.to(dtype) @ downs).masked_fill_(adapters[:, None] != owners, 0) @ ups
            return (out,)

        return low_rank

    def _cached(self, op: Op, count: int, dtype: torch.dtype) -> Tensor:
        pool, offset = self._resources.cache.places[op]
        return self._resources.pools[pool].view(dtype).narrow(1, offset // dtype.itemsize, count)

    def _states(self, op: Recurrent) -> Tensor:
        """[slot, float]"""
        return self._cached(op, op.state_floats, torch.float32)

    def _pages(self, op: Attention) -> Pages:
        cache, width = self._resources.cache, op.kv_width
        tokens = cache.layout.page_tokens
        both = self._cached(op, 2 * tokens * width, torch.float32 if cache.fp32 else torch.float16)
        keys, values = both.unflatten(1, (2, width // op.head_size, tokens, op.head_size)).unbind(1)
        return Pages(keys, values, cache.places[op][0])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """With no copy if they are neighbouring columns of one tensor, as the results of a joined product are."""
    first, width = parts[0], 0
    for part in parts:
        adjacent = part._base is first._base and part.storage_offset() == first.storage_offset() + width
        if part._base is None or not adjacent:
            return torch.cat(list(parts), 1)
        width += part.shape[1]
    return first.as_strided((len(first), width), first.stride())


def _best_groups(scores: Tensor, groups: int, kept: int) -> Tensor:
    if kept == groups:
        return scores
    grouped = scores.view(len(scores), groups, -1)
    worst = grouped.topk(2).values.sum(2).topk(groups - kept, largest=False).indices
    return grouped.scatter_(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)


def _causal(batch: DeviceBatch) -> DeviceBatch:
    if batch.host_runs and all(run.causal for run in batch.host_runs):
        return batch
    runs = batch.runs.clone()
    runs[:, -1].fill_(1)
    return replace(batch, runs=runs, host_runs=[run._replace(causal=True) for run in batch.host_runs])


def _renumbered(chosen: Tensor, own: range) -> Tensor:
    return (chosen - own.start).masked_fill_((chosen < own.start) | (chosen >= own.stop), -1)


def _angles(turns: Tensor, scale: float) -> Tensor:
    return torch.cat([turns.cos(), turns.sin()], 1).mul_(scale).contiguous()


def _scale_by_position(x: Tensor, positions: Tensor, op: ScaleByPosition) -> Tensor:
    shifted = positions + op.shift
    periods = (shifted / op.period - 1).clamp_(min=0) if op.smooth else (shifted // op.period).float()
    scales = 1 + op.strength * periods.log1p()
    return (x * scales[:, None]).to(x.dtype)
