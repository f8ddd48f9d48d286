"""What a set of kernels supplies, and the tensors that they are given. `graph/ops` has the mathematics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from stoker.backends.matrix import Packed
from stoker.checkpoint.weight import Floats
from stoker.graph.program import Gating, Reach, Routing


class Run(NamedTuple):
    """One sequence's rows in a batch."""

    row: int
    tokens: int
    position: int
    state: int
    adapter: int
    causal: bool


@dataclass(frozen=True)
class DeviceBatch:
    """Its tensors are int32. A batch for a CUDA graph is padded with rows of no run, and with runs of no tokens.

    It has no `host_runs`, so kernels that can be captured need only the tensors, and `most_tokens`.
    """

    tokens: Tensor  # [row]
    positions: Tensor  # [row], in the sequence
    rope_positions: Tensor  # [3, row]
    owners: Tensor  # [row]: its run, or -1
    snapshots: Tensor  # [row]: the slot that gets the recurrent state after it, or -1
    stops: Tensor  # [row]: the row after the next snapshot of its run, or else after its run
    blocks: Tensor  # how many blocks the delta rule has in runs that are not short, then the first row of each
    runs: Tensor  # [run, the fields of Run]
    tables: Tensor  # [group, run, page]; -1 for a page that has left its window
    most_tokens: int  # of any run
    host_runs: Sequence[Run]
    host_snapshots: Sequence[tuple[int, int]]  # (row, slot)


class Weights(NamedTuple):
    packed: Packed
    memory: Tensor  # uint8


class Dense(NamedTuple):
    """16-bit weights, row-major and in the activations' type, as cuBLAS reads them."""

    matrix: Tensor  # [output, column]
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class ExpertWeights(NamedTuple):
    gate: Packed
    up: Packed
    down: Packed
    blobs: Tensor  # uint8, [slot, byte]
    most: int = 0  # distinct slots in one call, where that is fewer than all


class Pages(NamedTuple):
    """One layer's cache, each [page, KV head, token, dimension]. Pages need not be adjacent in memory."""

    keys: Tensor
    values: Tensor
    group: int


class Edits(NamedTuple):
    """What to change in rows of logits: first the repetition penalty, then the others, then the mask."""

    counts: Tensor  # int32 [slot, token]: twice its uses in the reply, plus one if the prompt has it
    slots: Tensor  # [row]; -1 for no penalties
    penalties: Tensor  # [row, (presence, frequency, repetition)]
    masks: Tensor  # int32 [mask, word]
    masked: Tensor  # [row]: its mask, or -1


class Draws(NamedTuple):
    """A greedy row's scale is 0, and so is a top k that cuts nothing."""

    settings: Tensor  # [row, (scale, top k, top p, min p, uniform)]
    host_settings: Floats

    @property
    def filtered(self) -> bool:
        return bool((self.host_settings[:, 1:4] != (0, 1, 0)).any())


class Kernels(Protocol):
    """Activations are [row, width] of one float type, maybe as columns of a wider tensor. Small weights are fp32.

    Recurrent `states` are fp32 [slot, float], with rows that need not be adjacent. A run at position 0 starts from
    zeros, whatever its slot holds. What a padding row gives is unspecified but finite, and it writes to no cache.
    """

    capturable: bool

    def embed(self, batch: DeviceBatch, table: Weights | Dense, scale: float, out: Tensor) -> None:
        """Leaves the rows of negative tokens as they are. `out` is fp32."""

    def linear(self, x: Tensor, weights: Weights | Dense, fp32: bool = False) -> Tensor:
        """With `fp32`, the result is not rounded to the type of `x`."""

    def gated_linear(self, x: Tensor, gate: Weights, up: Weights, gating: Gating) -> Tensor: ...

    def route(self, logits: Tensor, count: int, routing: Routing) -> tuple[Tensor, Tensor]:
        """int32 experts, best first, and their fp32 weights; each [row, count]."""

    def experts(
        self, x: Tensor, slots: Tensor, shares: Tensor, weights: ExpertWeights, gating: Gating, weigh_inputs: bool
    ) -> Tensor:
        """The fp32 sum of `shares` times the experts in `slots`, both [row, count]. A slot of -1 adds nothing."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """`x` may be fp32. The result has the activations' type."""

    def add_rms_norm(self, a: Tensor, b: Tensor, scale: float, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """a + b * scale, and its norm. `a` and the sum are fp32, as a residual stream outgrows fp16. `b` may be."""

    def gate(self, gates: Tensor, x: Tensor, gating: Gating) -> Tensor: ...

    def gated_norm(self, gates: Tensor, x: Tensor, norm: Norm, gating: Gating) -> Tensor:
        """The gate of the norm of `x`, for a gating that is linear in it."""

    def rope(self, x: Tensor, angles: Tensor, head_size: int, interleaved: bool, norm: Norm | None = None) -> Tensor:
        """`angles` are fp32. The `norm` of each head comes first."""

    def attention(
        self,
        batch: DeviceBatch,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pages: Pages,
        scale: float,
        reach: Reach,
        sinks: Tensor | None,
    ) -> Tensor: ...

    def causal_conv(
        self,
        batch: DeviceBatch,
        x: Tensor,
        taps: Tensor,
        states: Tensor,
        norm: Norm | None = None,
        head_size: int = 0,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        """A state is [tap - 1, channel], oldest first.

        `norm` follows, for each head of the first channels. It has a weight for each of those channels.
        """

    def delta_rule(
        self, batch: DeviceBatch, inputs: Sequence[Tensor], key_size: int, rates: Tensor, biases: Tensor, states: Tensor
    ) -> Tensor:
        """`inputs` are q, k, v, a and b. A state is [value head, key dimension, value dimension]."""

    def selective_scan(
        self, batch: DeviceBatch, inputs: Sequence[Tensor], key_size: int, rates: Tensor, biases: Tensor, states: Tensor
    ) -> Tensor:
        """As `delta_rule`, with no b. It leaves out the skip."""

    def adjust(self, logits: Tensor, edits: Edits) -> None: ...

    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        """An int32 token for each row, or -1 if its largest logit is not finite."""


class RoutedExperts(Protocol):
    """One layer's experts, wherever they are kept."""

    @property
    def capturable(self) -> bool:
        """Whether a call never waits for the host, so that it can be part of a CUDA graph."""

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """As `Kernels.experts`, but `chosen` are the router's experts; -1 in a padding row."""


class Handler(NamedTuple):
    """An operation that the back end lacks. `run(op, *inputs)` gives its one output, in the first input's type."""

    run: Callable[..., Tensor]
    capturable: bool = False
