"""Where each layer's keys, values and recurrent state lie."""

from dataclasses import dataclass

from stoker import _native
from stoker._native import PAGE_TOKENS
from stoker.errors import ConfigError
from stoker.graph.program import Attention, CausalConv, DeltaRule, Op, Program, Reach
from stoker.system.memory import PAGE, SlotMemory, round_up

_ALIGNMENT = 256
_KV_BYTES = {"f16": 2, "f32": 4}


class CacheMap:
    """A page holds its tokens for every layer of its group, so it is copied or given back in one piece."""

    def __init__(self, program: Program, dtype: str = "f16") -> None:
        self.type = _native.CacheType[dtype]
        reaches = tuple(dict.fromkeys(op.reach for op in program.body if isinstance(op, Attention)))
        sizes = [0] * (len(reaches) + 1)
        self.places: dict[Op, tuple[int, int]] = {}  # pool and offset
        for op in program.body:
            if isinstance(op, Attention):
                pool, heads = reaches.index(op.reach), op.inputs[1].width // op.head_size
                size = heads * _native.head_page_bytes(op.head_size, self.type)
            elif isinstance(op, CausalConv | DeltaRule):
                pool, size = len(reaches), round_up(4 * op.state_floats, 64)
            else:
                continue
            self.places[op] = pool, sizes[pool]
            sizes[pool] += size
        *page_bytes, state_bytes = (round_up(size, PAGE) for size in sizes)
        self.layout = CacheLayout(_native.PAGE_TOKENS, reaches, tuple(page_bytes), state_bytes)

    def allocate(self, budget: int) -> list[SlotMemory]:
        """Any one pool may come to take the whole budget. Address space costs nothing."""
        return [SlotMemory(max(1, budget // size), size) for size in self.layout.slot_bytes]


def cache_bytes(op: Op, kv_cache_dtype: str) -> int:
    """An operation's share of one page or state."""
    if kv_cache_dtype not in _KV_BYTES:
        raise ConfigError(f"kv_cache_dtype {kv_cache_dtype} needs the native back end; with torch, use f16 or f32")
    if isinstance(op, Attention):
        return round_up(2 * PAGE_TOKENS * op.inputs[1].width * _KV_BYTES[kv_cache_dtype], _ALIGNMENT)
    return round_up(4 * op.state_floats, _ALIGNMENT) if isinstance(op, CausalConv | DeltaRule) else 0


class DeviceCacheMap:
    """As on the CPU, a page holds its tokens for every layer of its group, so that it is copied in one piece."""

    def __init__(self, program: Program, kv_cache_dtype: str) -> None:
        self.fp32 = kv_cache_dtype == "f32"
        reaches = tuple(dict.fromkeys(op.reach for op in program.body if isinstance(op, Attention)))
        sizes = [0] * (len(reaches) + 1)
        self.places: dict[Op, tuple[int, int]] = {}  # pool and offset
        for op in program.body:
            if isinstance(op, Attention | CausalConv | DeltaRule):
                pool = reaches.index(op.reach) if isinstance(op, Attention) else len(reaches)
                self.places[op] = pool, sizes[pool]
                sizes[pool] += cache_bytes(op, kv_cache_dtype) or _ALIGNMENT
        self.layout = CacheLayout(PAGE_TOKENS, reaches, tuple(sizes[:-1]), sizes[-1])


@dataclass(frozen=True)
class CacheLayout:
    """Layers with the same reach form a group, with its own pages. Recurrent layers share one state a sequence.

    Each group is a pool of equal slots. States are the pool after the last group.
    """

    page_tokens: int
    reaches: tuple[Reach, ...]
    page_bytes: tuple[int, ...]
    state_bytes: int = 0

    @property
    def slot_bytes(self) -> tuple[int, ...]:
        return (*self.page_bytes, self.state_bytes) if self.state_bytes else self.page_bytes

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def peak_pages(self, reach: Reach, tokens: int, step_tokens: int) -> int:
        """The most pages that a sequence holds on its way to `tokens`."""
        held = self.pages(tokens)
        return min(held, self.pages(reach.window + step_tokens) + 1) if reach.window else held

    def peak_bytes(self, tokens: int, step_tokens: int) -> int:
        """With a spare page and state, from which a cached prefix is copied."""
        groups = zip(self.reaches, self.page_bytes, strict=True)
        return 2 * self.state_bytes + sum((self.peak_pages(r, tokens, step_tokens) + 1) * size for r, size in groups)
