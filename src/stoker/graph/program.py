"""A traced model: a list of operations that belongs to no back end. `ops.py` says what each computes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Floats, Weight

TOKEN_TYPE_AXIS = 1  # of an encoder's positions

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Routing = Literal["softmax_of_chosen", "softmax_of_all", "sigmoid"]


@dataclass(frozen=True, eq=False)
class Value:
    """`width` floats for each token of the batch or, if `wanted`, for each token whose result is wanted."""

    width: int
    wanted: bool = False


@dataclass(frozen=True, eq=False)
class Projection:
    """x -> weight @ x + bias. It is rows `source_rows` (by default, all) of the checkpoint's module `name`.

    A `sensitive` one is small and steers the rest, as a router does, so it is never quantised.
    """

    name: str
    weight: Weight
    bias: Floats | None = None
    source_rows: NDArray[np.intp] | None = None
    sensitive: bool = False

    def take(self, rows: NDArray[np.intp]) -> "Projection":
        contiguous = np.array_equal(rows, np.arange(rows[0], rows[0] + len(rows)))
        return replace(
            self,
            weight=self.weight.slice_rows(int(rows[0]), len(rows)) if contiguous else self.weight.take_rows(rows),
            bias=None if self.bias is None else self.bias[rows],
            source_rows=rows if self.source_rows is None else self.source_rows[rows],
        )


@dataclass(frozen=True)
class Gating:
    activation: Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"] = "silu"
    limit: float = 0.0


@dataclass(frozen=True)
class Reach:
    """How far back attention sees: everything, the last `window` tokens, or to the start of a chunk of that size."""

    window: int = 0
    chunked: bool = False

    def first_key(self, position: int) -> int:
        if not self.window:
            return 0
        return position - position % self.window if self.chunked else max(0, position - self.window + 1)


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Weighted(Op):
    """An operation with matrices. Passes that change weights need to know no more about it."""

    projections: tuple[Projection, ...]

    def map(self, change: Callable[[Projection], Projection]) -> Self:
        return replace(self, projections=tuple(map(change, self.projections)))


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Computes nothing. Whoever runs the program gives its rows."""


@dataclass(frozen=True, eq=False)
class Embed(Weighted):
    scale: float


@dataclass(frozen=True, eq=False)
class Linear(Weighted):
    pass


@dataclass(frozen=True, eq=False)
class GatedLinear(Weighted):
    gating: Gating

    def unfused(self) -> tuple[Linear, "Gate"]:
        halves = replace(self.outputs[0]), replace(self.outputs[0])
        return Linear(self.inputs, halves, self.projections), Gate(halves, self.outputs, self.gating)


@dataclass(frozen=True, eq=False)
class Experts(Weighted):
    """`projections` is the gate, up and down of each expert in turn.

    A row of `tallies` is an expert's `Tally.sums` for its inputs, then for its down projection's.
    """

    gating: Gating
    weigh_inputs: bool
    tallies: NDArray[np.float64] | None = None


@dataclass(frozen=True, eq=False)
class Tally(Op):
    """For calibration. Counts its input's rows in `sums[0]`, and adds each column's squares to the rest."""

    sums: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LowRank(Op):
    """Adds `up @ down @ inputs[0]` to `inputs[1]` in place, with the `(down, up)` of each row's own adapter."""

    adapters: tuple[tuple[Projection, Projection] | None, ...]


@dataclass(frozen=True, eq=False)
class RmsNorm(Op):
    weight: Floats
    epsilon: float


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    weight: Floats
    bias: Floats
    epsilon: float


@dataclass(frozen=True, eq=False)
class Activate(Op):
    activation: Activation


@dataclass(frozen=True, eq=False)
class AddPositions(Op):
    table: Floats
    axis: int


@dataclass(frozen=True, eq=False)
class Add(Op):
    scale: float


@dataclass(frozen=True, eq=False)
class Gate(Op):
    gating: Gating


@dataclass(frozen=True, eq=False)
class SelectWanted(Op):
    pass


@dataclass(frozen=True, eq=False)
class EndLayer(Op):
    """Computes nothing. Its input, and rope angles, are all that later layers read."""


@dataclass(frozen=True, eq=False)
class RopeAngles(Op):
    frequencies: Floats
    axes: tuple[int, ...]
    scale: float


@dataclass(frozen=True, eq=False)
class Rope(Op):
    head_size: int
    interleaved: bool


@dataclass(frozen=True, eq=False)
class ScaleByPosition(Op):
    strength: float
    period: int
    shift: int


@dataclass(frozen=True, eq=False)
class Attention(Op):
    head_size: int
    scale: float
    reach: Reach
    sinks: Floats | None


@dataclass(frozen=True, eq=False)
class EncoderAttention(Op):
    head_size: int
    scale: float


@dataclass(frozen=True, eq=False)
class Route(Op):
    routing: Routing


@dataclass(frozen=True, eq=False)
class CausalConv(Op):
    taps: Floats

    @property
    def state_floats(self) -> int:
        return (len(self.taps) - 1) * self.inputs[0].width


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    key_size: int
    decay_rates: Floats
    decay_biases: Floats

    @property
    def state_floats(self) -> int:
        return self.key_size * self.outputs[0].width


@dataclass(frozen=True, eq=False)
class AllReduce(Op):
    """The sum of its input over all ranks. Nothing else reads that input afterwards."""


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """Puts input column i at `places[i]`, and zeros elsewhere."""

    places: NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class OwnRoutes(Op):
    """Numbers the chosen experts from the start of `experts`. Any other becomes -1, which adds nothing."""

    experts: range


@dataclass(frozen=True)
class Program:
    """`body` takes tokens to `hidden`. `head` takes that to `logits`, and runs on a few rows at a time.

    With no head, `logits` is `hidden` and it can only be probed. One that is not `causal` reads each text whole.
    """

    body: tuple[Op, ...]
    head: tuple[Op, ...]
    hidden: Value
    logits: Value
    context: int
    causal: bool = True

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.head

    def layers(self) -> list[tuple[Op, ...]]:
        """The body in parts. The embedding goes with the first, and the final norm with the last."""
        ends = [index + 1 for index, op in enumerate(self.body) if isinstance(op, EndLayer)][:-1]
        return [self.body[start:stop] for start, stop in pairwise([0, *ends, len(self.body)])]

    def projections(self) -> list[Projection]:
        """The output head is last."""
        return [each for op in self.ops if isinstance(op, Weighted) for each in op.projections]

    def weight_bytes(self) -> Counter[str]:
        """By format."""
        sizes: Counter[str] = Counter()
        for weight in {each.weight for each in self.projections()}:
            sizes[weight.format.name] += weight.nbytes
        pairs = [pair for op in self.ops if isinstance(op, LowRank) for pair in op.adapters if pair]
        for weight in {each.weight for pair in pairs for each in pair}:
            sizes["adapters"] += weight.nbytes
        return sizes

    def rewrite(self, change: Callable[[Op], Sequence[Op]]) -> "Program":
        """A pass: puts `change(op)` in place of each operation."""
        body, head = (tuple(new for op in ops for new in change(op)) for ops in (self.body, self.head))
        return replace(self, body=body, head=head)
