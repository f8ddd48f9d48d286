"""Attention: to the keys and values in the cache, or within a sequence that is read whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from stoker.checkpoint.weight import Floats
from stoker.graph import limits, tiles
from stoker.graph.program import Columns, Cost, DeviceStep, Heads, Op, Reach, StepLoad, Value


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Stores `k` and `v` in the cache and attends to it. A head's sink is a logit that has no value."""

    head_size: int
    scale: float
    reach: Reach
    sinks: Floats | None

    precision = "activations"

    @classmethod
    def of(
        cls, q: Value, k: Value, v: Value, head_size: int, scale: float, reach: Reach, sinks: Floats | None = None
    ) -> Self:
        return cls((q, k, v), (q.like(),), head_size, scale, reach, sinks)

    @property
    def kv_width(self) -> int:
        """The floats of a token's keys in the cache, and as many of its values."""
        return self.inputs[1].width

    @property
    def heads(self) -> Heads:
        return Heads(self.inputs[0].width // self.head_size, self.kv_width // self.head_size, self.inputs[1:])

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        heads = own[self.outputs[0]][:: self.head_size] // self.head_size
        return self if self.sinks is None else replace(self, sinks=self.sinks[heads])

    def cost(self, load: StepLoad) -> Cost:
        positions = range(load.depth, load.depth + load.tokens)
        asking = positions[-1:] if self.inputs[0].wanted else positions
        keys = sum(position + 1 - self.reach.first_key(position) for position in asking)
        held = positions.stop - self.reach.first_key(load.depth)
        return Cost(2 * self.kv_width * held * load.kv_itemsize, 0, 2 * self.inputs[0].width * keys * load.sequences)

    def device_scratch(self, step: DeviceStep) -> int:
        if not step.triton:
            return self._reference_scratch(step)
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
