"""Attention: to the keys and values in the cache, or within a sequence that is read whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from stoker import _native
from stoker._native import PAGE_TOKENS
from stoker.checkpoint.weight import Floats
from stoker.graph import limits, tiles
from stoker.graph.program import Columns, Cost, DeviceStep, Heads, Op, Paged, Reach, StepLoad, Value


@dataclass(frozen=True, eq=False)
class Attention(Paged):
    """Stores `k` and `v` in the cache and attends to it. A head's sink is a logit that has no value.

    `q` may have only the wanted rows. If it is `causal`, not even an image's tokens see those after them.
    """

    head_size: int
    scale: float
    sinks: Floats | None
    causal: bool

    precision = "activations"

    @classmethod
    def of(
        cls,
        q: Value,
        k: Value,
        v: Value,
        head_size: int,
        scale: float,
        reach: Reach,
        sinks: Floats | None = None,
        causal: bool = False,
    ) -> Self:
        return cls((q, k, v), (q.like(),), reach, head_size, scale, sinks, causal)

    @property
    def kv_width(self) -> int:
        """The floats of a token's keys in the cache, and as many of its values."""
        return self.inputs[1].width

    @property
    def heads(self) -> Heads:
        return Heads(self.inputs[0].width // self.head_size, self.kv_width // self.head_size, self.inputs[1:3])

    def page_bytes(self, cache: _native.CacheType) -> int:
        return self.heads.groups * _native.head_page_bytes(self.head_size, cache)

    def device_page_bytes(self, itemsize: int) -> int:
        return 2 * PAGE_TOKENS * self.kv_width * itemsize

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        heads = own[self.outputs[0]][:: self.head_size] // self.head_size
        return self if self.sinks is None else replace(self, sinks=self.sinks[heads])

    def cost(self, load: StepLoad) -> Cost:
        positions = range(load.depth, load.depth + load.tokens)
        asking = positions[-1:] if self.inputs[0].wanted else positions
        keys = sum(position + 1 - self.reach.first_key(position) for position in asking)
        held = positions.stop - self.reach.first_key(load.depth)
        return Cost(2 * self.kv_width * held * load.kv_itemsize, 0, 2 * self.inputs[0].width * keys * load.sequences)

    def device_scratch(self, step: DeviceStep) -> int:
        # Wanted rows are put back among the others, and then taken from the result.
        spread = 2 * step.rows * step.itemsize * self.outputs[0].width * self.outputs[0].wanted
        return spread + (self._triton_scratch(step) if step.triton else self._reference_scratch(step))

    def _triton_scratch(self, step: DeviceStep) -> int:
        flashes = tiles.suits_flash(self.head_size, self.reach, self.sinks is not None, tiles.Card(step.tensor_cores))
        # FlashAttention holds a span's keys, values and result, beside the fp32 sum so far.
        flashing = 4 * limits.GATHERED_KEYS + 6 * step.rows * self.outputs[0].width
        spans = attention_scratch(step.rows, self.heads.total, self.heads.groups, self.head_size)
        return spans + (flashing if flashes and step.rows >= limits.LONG_RUN else 0)

    def _reference_scratch(self, step: DeviceStep) -> int:
        """A span is bounded by its scores or by its keys. It is largest for a run that has both at the bound."""
        width, kv_width = self.inputs[0].width, self.kv_width
        heads, longest = self.heads.total, min(step.rows, limits.ATTENTION_QUERIES)

        def attending(members: int, tokens: int) -> int:
            keys = limits.ATTENTION_FLOATS // max(kv_width, tokens * heads)
            return 16 * members * tokens * width + keys * (tokens * (4 * heads + 3) + 6 * kv_width)

        return max(attending(step.sequences, 1), attending(1, min(longest, kv_width // heads)), attending(1, longest))


@dataclass(frozen=True, eq=False)
class Recall(Op):
    """The keys and values that another program's `keeper` has in the cache, so that attention here can share them."""

    keeper: Attention

    precision = "activations"


@dataclass(frozen=True, eq=False)
class BiasedAttention(Attention):
    """Attention with a term of its own in each score. It has no Triton kernel, and runs whole on every rank."""

    def on_rank(self, own: Mapping[Value, Columns]) -> None:
        return None

    def device_scratch(self, step: DeviceStep) -> int:
        return 4 * self._reference_scratch(step)


@dataclass(frozen=True, eq=False)
class RelativeAttention(BiasedAttention):
    """Takes q, k, v, each head's weights and each head's sink. A key at distance d gains weights @ table[:, d]."""

    table: Floats

    @classmethod
    def among(cls, inputs: tuple[Value, ...], head_size: int, reach: Reach, table: Floats) -> Self:
        return cls(inputs, (inputs[0].like(),), reach, head_size, head_size**-0.5, None, True, table)


@dataclass(frozen=True, eq=False)
class ChooseBlocks(Paged):
    """For each row, the finished blocks of `block` tokens with the highest sums over heads of relu(q @ key).

    A block's key is that of its last token. The result is in ascending order, with infinities where there are too few.
    """

    block: int

    precision = "fp32"

    @classmethod
    def of(cls, q: Value, keys: Value, block: int, count: int) -> Self:
        return cls((q, keys), (q.like(count),), Reach(), block)

    def page_bytes(self, cache: _native.CacheType) -> int:
        return self.device_page_bytes(4)

    def device_page_bytes(self, itemsize: int) -> int:
        """Always fp32, since rounding a key could change the choice."""
        return 4 * PAGE_TOKENS // self.block * self.keys.width

    def cost(self, load: StepLoad) -> Cost:
        blocks = (load.depth + load.tokens) // self.block
        return Cost(4 * blocks * self.keys.width, 0, blocks * self.inputs[0].width * load.rows(self.keys))

    def device_scratch(self, step: DeviceStep) -> int:
        return 24 * limits.ATTENTION_FLOATS


@dataclass(frozen=True, eq=False)
class SparseAttention(BiasedAttention):
    """Takes q, k, v and chosen blocks. A token sees those blocks, and its own if that is unfinished."""

    block: int

    @classmethod
    def among(cls, inputs: tuple[Value, ...], head_size: int, block: int) -> Self:
        return cls(inputs, (inputs[0].like(),), Reach(), head_size, head_size**-0.5, None, True, block)


@dataclass(frozen=True, eq=False)
class EncoderAttention(Op):
    """Each chunk is a whole sequence, whose tokens see those up to `radius` away on either side, or all if it is 0.

    Nothing is cached. No heads are shared.
    """

    head_size: int
    scale: float
    radius: int

    precision = "activations"

    @classmethod
    def of(cls, q: Value, k: Value, v: Value, head_size: int, scale: float, radius: int = 0) -> Self:
        return cls((q, k, v), (q.like(),), head_size, scale, radius)

    def cpu_scratch(self) -> int:
        """Keys and values, in pages that may be half empty."""
        return 16 * self.inputs[1].width

    def device_scratch(self, step: DeviceStep) -> int:
        """Padded up to twice: q, k and v, and the result in two orders."""
        return 10 * step.rows * self.outputs[0].width * step.itemsize


def attention_scratch(rows: int, heads: int, kv_heads: int, head_size: int) -> int:
    """Of the spans that Triton cuts contexts into: the most for any contexts."""
    tile = tiles.query_tile(rows, heads // kv_heads, head_size, tiles.Card(True, True))
    programs = tiles.ceil_div(rows * heads // kv_heads, tile.rows) * kv_heads
    spans = tiles.span_count(programs, tiles.MOST_SPANS * tiles.LEAST_SPAN)
    return 4 * rows * heads * spans * (head_size + 1) if spans > 1 else 0
