"""The operations that models are written against. Calling one records it; nothing is computed."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Bytes, Floats
from stoker.graph import program
from stoker.graph.program import Activation, Gating, Op, Program, Projection, Reach, Routing, Value


class ExpertStore(Protocol):
    """Where a back end reads one layer's experts. Each is a contiguous, page-aligned row of `blobs`.

    `slots[expert]` is its row, or -1 while it is not in memory. The store may change both between two runs.
    """

    @property
    def blobs(self) -> Bytes: ...
    @property
    def slots(self) -> NDArray[np.int32]: ...


class Ops:
    def __init__(self) -> None:
        self._ops: list[Op] = []

    def input(self, width: int) -> Value:
        """Rows that whoever runs the program fills in."""
        return self._record(program.Input((), (Value(width),)))

    def embed(self, table: Projection, scale: float = 1.0) -> Value:
        return self._record(program.Embed((), (Value(table.weight.columns),), (table,), scale))

    def linears(self, x: Value, *projections: Projection) -> tuple[Value, ...]:
        outputs = tuple(Value(projection.weight.rows, x.wanted) for projection in projections)
        self._record(program.Linear((x,), outputs, projections))
        return outputs

    def linear(self, x: Value, projection: Projection) -> Value:
        return self.linears(x, projection)[0]

    def gated_mlp(self, x: Value, gate: Projection, up: Projection, down: Projection, gating: Gating) -> Value:
        inner = self._record(program.GatedLinear((x,), (Value(gate.weight.rows, x.wanted),), (gate, up), gating))
        return self.linear(inner, down)

    def route(self, logits: Value, count: int, routing: Routing) -> Value:
        """The `count` experts with the highest logits, best first, and then their weights."""
        return self._record(program.Route((logits,), (Value(2 * count, logits.wanted),), routing))

    def experts(
        self,
        x: Value,
        routes: Value,
        experts: Sequence[Sequence[Projection]],
        gating: Gating,
        weigh_inputs: bool = False,
    ) -> Value:
        """The weighted sum of the routed gated MLPs, each a gate, up and down, in router order."""
        projections = tuple(projection for expert in experts for projection in expert)
        return self._record(program.Experts((x, routes), _like(x), projections, gating, weigh_inputs))

    def rms_norm(self, x: Value, weight: Floats, epsilon: float) -> Value:
        """Normalises each run of `len(weight)` values by itself, so a short weight gives a norm for each head."""
        return self._record(program.RmsNorm((x,), _like(x), weight, epsilon))

    def layer_norm(self, x: Value, weight: Floats, bias: Floats, epsilon: float) -> Value:
        return self._record(program.LayerNorm((x,), _like(x), weight, bias, epsilon))

    def activate(self, x: Value, activation: Activation) -> Value:
        return self._record(program.Activate((x,), _like(x), activation))

    def add_positions(self, x: Value, table: Floats, axis: int = 0) -> Value:
        """x + table[position along `axis`]. The last row serves every later position."""
        return self._record(program.AddPositions((x,), _like(x), table, axis))

    def add(self, a: Value, b: Value, scale: float = 1.0) -> Value:
        """a + b * scale"""
        return self._record(program.Add((a, b), _like(a), scale))

    def gate(self, gates: Value, x: Value, gating: Gating) -> Value:
        """activation(gates) * x. One gate may serve a whole row."""
        return self._record(program.Gate((gates, x), _like(x), gating))

    def wanted(self, x: Value) -> Value:
        """Only the rows whose results are asked for."""
        return self._record(program.SelectWanted((x,), (Value(x.width, wanted=True),)))

    def end_layer(self, x: Value) -> None:
        """A place where the model may be cut between devices."""
        self._ops.append(program.EndLayer((x,), ()))

    def rope_angles(self, frequencies: Floats, scale: float = 1.0, axes: Sequence[int] | None = None) -> Value:
        """Cosines, then sines, times `scale`. Frequency i turns with the position along `axes[i]`."""
        axes = tuple(axes or [0] * len(frequencies))
        return self._record(program.RopeAngles((), (Value(2 * len(frequencies)),), frequencies, axes, scale))

    def rope(self, x: Value, angles: Value, head_size: int, interleaved: bool = False) -> Value:
        """Rotates the first `angles.width` values of each head: half against half, or neighbours if `interleaved`."""
        return self._record(program.Rope((x, angles), _like(x), head_size, interleaved))

    def scale_by_position(self, x: Value, strength: float, period: int, shift: int) -> Value:
        """x * (1 + strength * log(1 + (position + shift) // period))"""
        return self._record(program.ScaleByPosition((x,), _like(x), strength, period, shift))

    def attention(
        self, q: Value, k: Value, v: Value, head_size: int, scale: float, reach: Reach, sinks: Floats | None = None
    ) -> Value:
        """Stores `k` and `v` in the cache and attends to it. A head's sink is a logit that has no value."""
        return self._record(program.Attention((q, k, v), _like(q), head_size, scale, reach, sinks))

    def encoder_attention(self, q: Value, k: Value, v: Value, head_size: int, scale: float) -> Value:
        """Each chunk is a whole sequence, whose tokens all see one another. Nothing is cached. No heads are shared."""
        return self._record(program.EncoderAttention((q, k, v), _like(q), head_size, scale))

    def causal_conv(self, x: Value, taps: Floats) -> Value:
        """SiLU of a depthwise convolution over time. `taps` is `[tap, channel]`, oldest first."""
        return self._record(program.CausalConv((x,), _like(x), taps))

    def delta_rule(
        self, q: Value, k: Value, v: Value, a: Value, b: Value, key_size: int, rates: Floats, biases: Floats
    ) -> Value:
        """For each value head: S *= exp(rate * softplus(a + bias)); S += k ⊗ sigmoid(b) * (v - k @ S); gives q @ S."""
        return self._record(program.DeltaRule((q, k, v, a, b), _like(v), key_size, rates, biases))

    def finish(self, hidden: Value, head: Projection, context: int) -> Program:
        body = tuple(self._ops)
        logits = self.linear(hidden, head)
        return Program(body, tuple(self._ops[len(body) :]), hidden, logits, context)

    def finish_encoder(self, hidden: Value, context: int) -> Program:
        """A program with no head. It is causal unless it has `encoder_attention`."""
        causal = not any(isinstance(op, program.EncoderAttention) for op in self._ops)
        return Program(tuple(self._ops), (), hidden, hidden, context, causal)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]


def _like(x: Value) -> tuple[Value]:
    return (Value(x.width, x.wanted),)
