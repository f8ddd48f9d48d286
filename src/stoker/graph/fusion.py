"""A pass that joins neighbouring operations which one kernel computes. It does not import torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.graph.ops.positions import Rope
from stoker.graph.ops.recurrent import CausalConv
from stoker.graph.ops.rowwise import Add, Gate, RmsNorm
from stoker.graph.program import DeviceStep, Gating, Op, Recurrent, Value

_CONVOLVED_HEADS = (32, 64, 128, 256)


@dataclass(frozen=True, eq=False)
class AddNorm(RmsNorm):
    """Gives a + b * scale, and its norm."""

    scale: float


@dataclass(frozen=True, eq=False)
class GatedNorm(RmsNorm):
    """Takes gates, and the values whose norm they multiply."""

    gating: Gating

    def device_scratch(self, step: DeviceStep) -> int:
        return 0 if step.triton else 12 * step.rows * self.outputs[0].width


@dataclass(frozen=True, eq=False)
class RopeNorm(RmsNorm):
    """Takes heads and angles, and rotates the norm of each head."""

    interleaved: bool

    def device_scratch(self, step: DeviceStep) -> int:
        return 0 if step.triton else 12 * step.rows * self.outputs[0].width


@dataclass(frozen=True, eq=False)
class Convolutions(Recurrent):
    """`parts` side by side, with one state where theirs lie. The first of them are followed by `norms`."""

    parts: tuple[CausalConv, ...]
    norms: tuple[RmsNorm, ...]

    @property
    def taps(self) -> Floats:
        return np.concatenate([part.taps for part in self.parts], 1)

    @property
    def bias(self) -> Floats | None:
        biases = [part.bias for part in self.parts if part.bias is not None]
        return np.concatenate(biases) if biases else None

    @property
    def state_floats(self) -> int:
        return sum(part.state_floats for part in self.parts)

    def device_scratch(self, step: DeviceStep) -> int:
        width = sum(each.width for each in self.outputs)
        return 0 if step.triton else 8 * step.rows * width + 12 * step.sequences * self.state_floats


def fuse(ops: Sequence[Op], kept: Value) -> list[Op]:
    uses = Counter([kept, *(value for op in ops for value in op.inputs)])
    norms = {op.inputs[0]: op for op in ops if isinstance(op, RmsNorm) and uses[op.inputs[0]] == 1}
    normed = {op.outputs[0]: op for op in ops if isinstance(op, RmsNorm) and uses[op.outputs[0]] == 1}
    fused: list[Op] = []
    absorbed: set[Op] = set()
    for kind, run in groupby(ops, _kind_of_convolution):
        if kind:
            fused.append(joined := _convolutions([op for op in run if isinstance(op, CausalConv)], norms))
            absorbed.update(joined.norms)
            continue
        for op in run:
            last = fused[-1] if fused else None
            if isinstance(op, RmsNorm) and isinstance(last, Add) and last.outputs == op.inputs and is_whole_norm(op):
                fused[-1] = AddNorm(last.inputs, op.inputs + op.outputs, op.weight, op.epsilon, last.scale)
                absorbed.add(op)
            elif (after := _after_norm(op, normed)) and after[0] not in absorbed:
                absorbed.add(after[0])
                fused.append(after[1])
            else:
                fused.append(op)
    return [op for op in fused if op not in absorbed]


def is_whole_norm(op: Op) -> bool:
    return isinstance(op, RmsNorm) and len(op.weight) == op.inputs[0].width


def _kind_of_convolution(op: Op) -> object:
    """Only those with SiLU are joined. Others may differ in precision, or read one another."""
    if not isinstance(op, CausalConv):
        return None
    return (len(op.taps), op.bias is None) if op.silu else op


def _convolutions(parts: Sequence[CausalConv], norms: dict[Value, RmsNorm]) -> Convolutions:
    following = [
        norms[part.outputs[0]] for part in takewhile(lambda part: part.silu and part.outputs[0] in norms, parts)
    ]
    kinds = {(len(norm.weight), norm.epsilon) for norm in following}
    if len(kinds) != 1 or len(following[0].weight) not in _CONVOLVED_HEADS:
        following = []
    outputs = tuple(op.outputs[0] for op in (*following, *parts[len(following) :]))
    return Convolutions(tuple(part.inputs[0] for part in parts), outputs, tuple(parts), tuple(following))


def _after_norm(op: Op, normed: dict[Value, RmsNorm]) -> tuple[RmsNorm, Op] | None:
    """A norm that only `op` reads, and the two together."""
    if isinstance(op, Gate) and (norm := normed.get(op.inputs[1])):
        if op.gating.is_linear and op.inputs[0].width == op.inputs[1].width:
            return norm, GatedNorm((op.inputs[0], *norm.inputs), op.outputs, norm.weight, norm.epsilon, op.gating)
    elif isinstance(op, Rope) and (norm := normed.get(op.inputs[0])) and len(norm.weight) == op.head_size:
        return norm, RopeNorm((*norm.inputs, op.inputs[1]), op.outputs, norm.weight, norm.epsilon, op.interleaved)
    return None
