"""A traced model: a list of operations that belongs to no back end, and what each operation declares about itself."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.checkpoint.weight import Floats, Weight

TOKEN_TYPE_AXIS = 1  # of an encoder's positions

Activation = Literal["gelu", "gelu_tanh", "identity", "relu", "sigmoid", "signed_sqrt", "silu", "tanh"]
Routing = Literal["softmax_of_chosen", "softmax_of_all", "sigmoid"]
Precision = Literal["input", "activations", "fp32"]
Columns = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Value:
    """`width` floats for each token of the batch or, if `wanted`, for each token whose result is wanted."""

    width: int
    wanted: bool = False

    def like(self, width: int | None = None) -> "Value":
        """A new value with the same rows and, by default, the same width."""
        return Value(self.width if width is None else width, self.wanted)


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
    """What a gate g does to a value u. With cap(x, limit) = limit * tanh(x / limit):

    `tanh` is cap(g, limit) * u, and `capped_swiglu` is cap(g, limit) * sigmoid(g) * cap(u, up_limit).
    `clamped_swiglu` is gpt-oss's. Any other is activation(g) * u.
    """

    activation: Activation | Literal["clamped_swiglu", "capped_swiglu"] = "silu"
    limit: float = 0.0
    up_limit: float = 0.0

    @property
    def is_linear(self) -> bool:
        """In the values that it gates."""
        return not self.activation.endswith("_swiglu")

    def native(self) -> _native.Gating:
        return _native.Gating(_native.Activation[self.activation], self.limit, self.up_limit)


@dataclass(frozen=True)
class Reach:
    """How far back attention sees: everything, the last `window` tokens, or to the start of a chunk of that size."""

    window: int = 0
    chunked: bool = False

    def first_key(self, position: int) -> int:
        if not self.window:
            return 0
        return position - position % self.window if self.chunked else max(0, position - self.window + 1)


class Heads(NamedTuple):
    """An operation's independent heads. They form `groups`, each with one part of the `shared` inputs."""

    total: int
    groups: int
    shared: tuple[Value, ...] = ()


class DeviceStep(NamedTuple):
    """What decides a kernel's scratch memory on the torch back end. `itemsize` is that of the activations."""

    rows: int
    sequences: int
    itemsize: int
    triton: bool
    tensor_cores: bool


class StepLoad(NamedTuple):
    """Each of `sequences` adds `tokens` to a context of `depth` that they share, with `kv_itemsize` in the cache."""

    sequences: int
    tokens: int = 1
    depth: int = 0
    kv_itemsize: int = 2

    def rows(self, value: Value) -> int:
        return self.sequences if value.wanted else self.sequences * self.tokens


class Cost(NamedTuple):
    """The least that a step must read from memory, and its multiply-adds."""

    read_bytes: float = 0
    integer_macs: float = 0
    float_macs: float = 0

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> Self:
        return cls(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, with all that the passes and the planner know of it. A back end adds only a kernel.

    A subclass has its settings and small weights as fields, and a class method `of` that gives the outputs their
    shapes. With the defaults here it has no state, takes no scratch memory, and runs whole on every rank.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    # The type of its outputs on the torch back end: its first input's, that of `--dtype`, or fp32.
    precision: ClassVar[Precision] = "input"

    @property
    def adapter_matrices(self) -> list[Projection]:
        return []

    def cost(self, load: StepLoad) -> Cost:
        return Cost()

    def cpu_scratch(self) -> int:
        """Bytes for each row on the native back end. The default has room for quantised inputs."""
        return 2 * sum(value.width for value in self.inputs)

    def device_scratch(self, step: DeviceStep) -> int:
        """The peak of its temporaries on the torch back end, in bytes beyond its inputs and outputs."""
        return 0

    @property
    def heads(self) -> Heads | None:
        """If it has any, they are dealt to the ranks, and the values around it follow that split."""
        return None

    @property
    def split_alike(self) -> tuple[Value, ...]:
        """Values of which a rank needs the same columns."""
        return ()

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        """Itself with the weights for a rank's `own` columns of its values, or None if it needs other columns too."""
        return None

    def keeps_partial(self, partial: Sequence[bool]) -> bool:
        """Whether it is linear in the inputs that are `partial` sums, so that the sum over ranks can come after it."""
        return False


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """An operation whose output column i depends on column i of its first input alone, so any split suits it."""

    @property
    def split_alike(self) -> tuple[Value, ...]:
        return self.inputs[0], self.outputs[0]

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        return self


@dataclass(frozen=True, eq=False)
class Recurrent(Op):
    """An operation with a state of fixed size for each sequence, which the cache holds, forks and snapshots."""

    precision: ClassVar[Precision] = "activations"

    @property
    def state_floats(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Paged(Op):
    """An operation that keeps its second input, the keys, in the cache's pages, for as far back as its `reach`.

    Those that are given the same keys share their pages, and only the first of them stores anything.
    """

    reach: Reach

    @property
    def keys(self) -> Value:
        return self.inputs[1]

    def page_bytes(self, cache: _native.CacheType) -> int:
        raise NotImplementedError

    def device_page_bytes(self, itemsize: int) -> int:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Weighted(Op):
    """An operation with matrices. Passes that change weights need to know no more about it."""

    projections: tuple[Projection, ...]

    precision: ClassVar[Precision] = "activations"

    @property
    def used_share(self) -> float:
        """The share of its matrices that one row is multiplied by."""
        return 1.0

    def cost(self, load: StepLoad) -> Cost:
        """Rows are taken to choose their matrices uniformly."""
        rows, used = load.rows(self.outputs[0]), self.used_share
        read, integer_macs, float_macs = 0, 0, 0
        for weight in dict.fromkeys(each.weight for each in self.projections):
            read += weight.nbytes
            if weight.format.quantized and not weight.format.name.startswith("F8"):
                integer_macs += weight.rows * weight.columns
            else:
                float_macs += weight.rows * weight.columns
        return Cost(read * (1 - (1 - used) ** rows), integer_macs * rows * used, float_macs * rows * used)

    def map(self, change: Callable[[Projection], Projection]) -> Self:
        return replace(self, projections=tuple(map(change, self.projections)))


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Rows that whoever runs the program fills in. It computes nothing."""

    precision = "fp32"

    @classmethod
    def of(cls, width: int) -> Self:
        return cls((), (Value(width),))


@dataclass(frozen=True, eq=False)
class EndLayer(Op):
    """A place where the model may be cut between devices. Its input is the residual stream."""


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
        for weight in {each.weight for op in self.ops for each in op.adapter_matrices}:
            sizes["adapters"] += weight.nbytes
        return sizes

    def rewrite(self, change: Callable[[Op], Sequence[Op]]) -> "Program":
        """A pass: puts `change(op)` in place of each operation."""
        body, head = (tuple(new for op in ops for new in change(op)) for ops in (self.body, self.head))
        return replace(self, body=body, head=head)
