"""The operations, each declared once in a module of this package, and the recorder that models are written against."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np

from stoker.graph.ops.attention import Attention, ChooseBlocks, EncoderAttention, RelativeAttention, SparseAttention
from stoker.graph.ops.experts import Experts, Route
from stoker.graph.ops.lookup import Lookup, TokenIds
from stoker.graph.ops.positions import AddPositions, Rope, RopeAngles, ScaleByPosition
from stoker.graph.ops.products import Embed, GatedLinear, HeadLinear, Linear
from stoker.graph.ops.recurrent import CausalConv, DeltaRule, SelectiveScan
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
from stoker.graph.program import EndLayer, Gating, Input, Op, Program, Projection, Recurrent, Value

_Arguments = ParamSpec("_Arguments")


def _recording(make: Callable[_Arguments, Op]) -> Callable[Concatenate["Ops", _Arguments], Value]:
    def method(ops: "Ops", /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> Value:
        return ops.record(make(*arguments, **options))

    return method


class Ops:
    """Records a program; nothing is computed. `record` takes any operation, and the usual ones have a short name."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def record(self, op: Op) -> Value:
        """Returns its first output."""
        if isinstance(op, Recurrent) and any(value.wanted for value in op.inputs):
            raise ValueError(f"a {type(op).__name__} must see every token, so it cannot come after `wanted`")
        self._ops.append(op)
        return op.outputs[0]

    input = _recording(Input.of)
    embed = _recording(Embed.of)
    token_ids = _recording(TokenIds.of)
    lookup = _recording(Lookup.of)
    head_linear = _recording(HeadLinear.of)
    route = _recording(Route.of)
    experts = _recording(Experts.of)
    rms_norm = _recording(RmsNorm.of)
    layer_norm = _recording(LayerNorm.of)
    activate = _recording(Activate.of)
    scale = _recording(Scale.of)
    clamp = _recording(Clamp.of)
    clip_length = _recording(ClipLength.of)
    add = _recording(Add.of)
    gate = _recording(Gate.of)
    dot = _recording(Dot.of)
    sum_parts = _recording(SumParts.of)
    softmax_mix = _recording(SoftmaxMix.of)
    arrange = _recording(Arrange.of)
    wanted = _recording(SelectWanted.of)
    add_positions = _recording(AddPositions.of)
    rope_angles = _recording(RopeAngles.of)
    rope = _recording(Rope.of)
    scale_by_position = _recording(ScaleByPosition.of)
    attention = _recording(Attention.of)
    relative_attention = _recording(RelativeAttention.among)
    choose_blocks = _recording(ChooseBlocks.of)
    sparse_attention = _recording(SparseAttention.among)
    encoder_attention = _recording(EncoderAttention.of)
    causal_conv = _recording(CausalConv.of)
    delta_rule = _recording(DeltaRule.of)
    selective_scan = _recording(SelectiveScan.of)

    def linears(self, x: Value, *projections: Projection) -> tuple[Value, ...]:
        self.record(op := Linear.of(x, *projections))
        return op.outputs

    def linear(self, x: Value, projection: Projection) -> Value:
        return self.record(Linear.of(x, projection))

    def gated_mlp(self, x: Value, gate: Projection, up: Projection, down: Projection, gating: Gating) -> Value:
        return self.linear(self.record(GatedLinear.of(x, gate, up, gating)), down)

    def delayed(self, x: Value, ages: Sequence[int]) -> Value:
        """What x was each of `ages` tokens ago, side by side. Before the start it was zero."""
        taps = np.arange(max(ages), -1, -1)[:, None] == np.repeat(ages, x.width)
        return self.causal_conv(self.repeated(x, len(ages)), taps.astype(np.float32))

    def repeated(self, x: Value, count: int) -> Value:
        """That many copies of it, side by side."""
        return x if count == 1 else self.arrange(x, order=np.tile(np.arange(x.width), count))

    def stretched(self, x: Value, width: int) -> Value:
        """Each column repeated in place, so as to make that width."""
        return self.arrange(x, order=np.arange(x.width).repeat(width // x.width))

    def end_layer(self, x: Value) -> None:
        self._ops.append(EndLayer((x,), ()))

    def finish(self, hidden: Value, head: Projection, context: int, soft_cap: float | None = None) -> Program:
        output: list[Op] = [Linear.of(hidden, head)]
        if soft_cap:
            output.append(Activate.of(output[0].outputs[0], "tanh", soft_cap))
        return Program(tuple(self._ops), tuple(output), hidden, output[-1].outputs[0], context)

    def finish_encoder(self, hidden: Value, context: int) -> Program:
        """A program with no head. It is causal unless it has `encoder_attention`."""
        causal = not any(isinstance(op, EncoderAttention) for op in self._ops)
        return Program(tuple(self._ops), (), hidden, hidden, context, causal)
