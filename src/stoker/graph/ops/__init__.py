"""The operations, each declared once in a module of this package, and the recorder that models are written against."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from stoker.graph.ops.attention import Attention, EncoderAttention
from stoker.graph.ops.experts import Experts, Route
from stoker.graph.ops.positions import AddPositions, Rope, RopeAngles, ScaleByPosition
from stoker.graph.ops.products import Embed, GatedLinear, Linear
from stoker.graph.ops.recurrent import CausalConv, DeltaRule
from stoker.graph.ops.rowwise import Activate, Add, Gate, LayerNorm, RmsNorm, SelectWanted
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
    route = _recording(Route.of)
    experts = _recording(Experts.of)
    rms_norm = _recording(RmsNorm.of)
    layer_norm = _recording(LayerNorm.of)
    activate = _recording(Activate.of)
    add = _recording(Add.of)
    gate = _recording(Gate.of)
    wanted = _recording(SelectWanted.of)
    add_positions = _recording(AddPositions.of)
    rope_angles = _recording(RopeAngles.of)
    rope = _recording(Rope.of)
    scale_by_position = _recording(ScaleByPosition.of)
    attention = _recording(Attention.of)
    encoder_attention = _recording(EncoderAttention.of)
    causal_conv = _recording(CausalConv.of)
    delta_rule = _recording(DeltaRule.of)

    def linears(self, x: Value, *projections: Projection) -> tuple[Value, ...]:
        self.record(op := Linear.of(x, *projections))
        return op.outputs

    def linear(self, x: Value, projection: Projection) -> Value:
        return self.record(Linear.of(x, projection))

    def gated_mlp(self, x: Value, gate: Projection, up: Projection, down: Projection, gating: Gating) -> Value:
        return self.linear(self.record(GatedLinear.of(x, gate, up, gating)), down)

    def end_layer(self, x: Value) -> None:
        self._ops.append(EndLayer((x,), ()))

    def finish(self, hidden: Value, head: Projection, context: int) -> Program:
        output = Linear.of(hidden, head)
        return Program(tuple(self._ops), (output,), hidden, output.outputs[0], context)

    def finish_encoder(self, hidden: Value, context: int) -> Program:
        """A program with no head. It is causal unless it has `encoder_attention`."""
        causal = not any(isinstance(op, EncoderAttention) for op in self._ops)
        return Program(tuple(self._ops), (), hidden, hidden, context, causal)
