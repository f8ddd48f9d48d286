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
    """SiLU of a depthwise convolution over time. `taps` is `[tap, channel]`, oldest first."""

    taps: Floats

    @classmethod
    def of(cls, x: Value, taps: Floats) -> Self:
        return cls((x,), (x.like(),), taps)

    @property
    def state_floats(self) -> int:
        return (len(self.taps) - 1) * self.inputs[0].width

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        return replace(self, taps=np.ascontiguousarray(self.taps[:, own[self.outputs[0]]]))


@dataclass(frozen=True, eq=False)
class DeltaRule(Recurrent):
    """For each value head: S *= exp(rate * softplus(a + bias)); S += k ⊗ sigmoid(b) * (v - k @ S); gives q @ S."""

    key_size: int
    decay_rates: Floats
    decay_biases: Floats

    @classmethod
    def of(cls, q: Value, k: Value, v: Value, a: Value, b: Value, key_size: int, rates: Floats, biases: Floats) -> Self:
        return cls((q, k, v, a, b), (v.like(),), key_size, rates, biases)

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
            in_blocks = tiles.delta_in_blocks(step.rows, self.key_size, tiles.Card(step.tensor_cores))
            return in_blocks * step.rows * self.heads.total * (2 * limits.DELTA_TOKENS * step.itemsize + 4)
        states = min(step.sequences * self.state_floats, max(self.state_floats, limits.DELTA_STATE_FLOATS))
        return 8 * states + 48 * limits.DELTA_TOKENS * self.outputs[0].width
