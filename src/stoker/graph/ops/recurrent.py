"""Operations that mix tokens through a state of fixed size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.graph import limits, tiles
from stoker.graph.program import Columns, Cost, DeviceStep, Elementwise, Heads, Recurrent, StepLoad, Value


@dataclass(frozen=True, eq=False)
class CausalConv(Recurrent, Elementwise):
    """A depthwise convolution over time, or its SiLU. `taps` is `[tap, channel]`, oldest first."""

    taps: Floats
    bias: Floats | None
    silu: bool

    precision = "input"

    @classmethod
    def of(cls, x: Value, taps: Floats, bias: Floats | None = None, *, silu: bool = False) -> Self:
        return cls((x,), (x.like(),), np.ascontiguousarray(taps, np.float32), bias, silu)

    @property
    def state_floats(self) -> int:
        return (len(self.taps) - 1) * self.inputs[0].width

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        channels = own[self.outputs[0]]
        bias = None if self.bias is None else self.bias[channels]
        return replace(self, taps=np.ascontiguousarray(self.taps[:, channels]), bias=bias)


@dataclass(frozen=True, eq=False)
class LinearAttention(Recurrent):
    """Takes q, k, v and a. Each value head has a matrix S, which decays by exp(rate * Δ). Δ = softplus(a + bias)."""

    key_size: int
    decay_rates: Floats
    decay_biases: Floats

    @property
    def state_floats(self) -> int:
        return self.key_size * self.outputs[0].width

    @property
    def heads(self) -> Heads:
        return Heads(len(self.decay_rates), self.inputs[1].width // self.key_size, self.inputs[:2])

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        heads = own[self.inputs[3]]
        return replace(self, decay_rates=self.decay_rates[heads], decay_biases=self.decay_biases[heads])

    def cost(self, load: StepLoad) -> Cost:
        return Cost(4 * self.state_floats * load.sequences, 0, 3 * self.state_floats * load.rows(self.inputs[0]))

    def device_scratch(self, step: DeviceStep) -> int:
        if step.triton:
            return self._triton_scratch(step)
        states = min(step.sequences * self.state_floats, max(self.state_floats, limits.DELTA_STATE_FLOATS))
        return 8 * states + 48 * limits.DELTA_TOKENS * self.heads.total * max(self.key_size, self._value_size)

    @property
    def _value_size(self) -> int:
        return self.outputs[0].width // self.heads.total

    def _triton_scratch(self, step: DeviceStep) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class DeltaRule(LinearAttention):
    """Also takes b. After the decay, S += k ⊗ sigmoid(b) * (v - k @ S). It gives q @ S."""

    @classmethod
    def of(cls, q: Value, k: Value, v: Value, a: Value, b: Value, key_size: int, rates: Floats, biases: Floats) -> Self:
        return cls((q, k, v, a, b), (v.like(),), key_size, rates, biases)

    def _triton_scratch(self, step: DeviceStep) -> int:
        in_blocks = tiles.delta_in_blocks(step.rows, self.key_size, tiles.Card(step.tensor_cores))
        return in_blocks * step.rows * self.heads.total * (2 * limits.DELTA_TOKENS * step.itemsize + 4)


@dataclass(frozen=True, eq=False)
class SelectiveScan(LinearAttention):
    """Mamba2's, where q, k and v are called C, B and x. After the decay, S += k ⊗ Δ * v. It gives q @ S + skip * v."""

    skips: Floats

    @classmethod
    def of(
        cls, q: Value, k: Value, v: Value, a: Value, key_size: int, rates: Floats, biases: Floats, skips: Floats
    ) -> Self:
        return cls((q, k, v, a), (v.like(),), key_size, rates, biases, skips)

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        return replace(super().on_rank(own), skips=self.skips[own[self.inputs[3]]])
