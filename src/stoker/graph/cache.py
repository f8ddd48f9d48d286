"""Where each layer's keys, values and recurrent state lie."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from stoker import _native
from stoker._native import PAGE_TOKENS
from stoker.errors import ConfigError
from stoker.graph.program import Op, Paged, Program, Reach, Recurrent
from stoker.system.memory import PAGE, SlotMemory, round_up

_ALIGNMENT = 256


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


def joined_layout(layouts: Sequence[CacheLayout]) -> CacheLayout:
    """A slot has a share on each stage, under the same number."""
    sizes = {reach: 0 for layout in layouts for reach in layout.reaches}
    for layout in layouts:
        for reach, size in zip(layout.reaches, layout.page_bytes, strict=True):
            sizes[reach] += size
    state_bytes = sum(layout.state_bytes for layout in layouts)
    return CacheLayout(layouts[0].page_tokens, tuple(sizes), tuple(sizes.values()), state_bytes)


class CacheMap:
    """The native back end's cache. `places` has each operation's pool, and its offset in a slot.

    `keepers` are those that store something there.
    """

    def __init__(self, program: Program, dtype: str = "f16") -> None:
        self.type, self.keepers = _native.CacheType[dtype], set[Op](_keepers(program.body).values())
        reaches, self.places, sizes = _lay_out(program, self._bytes)
        *page_bytes, state_bytes = (round_up(size, PAGE) for size in sizes)
        self.layout = CacheLayout(PAGE_TOKENS, reaches, tuple(page_bytes), state_bytes)

    def allocate(self, budget: int, slots: Sequence[int] | None = None) -> list[SlotMemory]:
        """Unless it has so many `slots`, any one pool may take the whole budget. Address space costs nothing."""
        sizes = self.layout.slot_bytes
        return list(map(SlotMemory, slots or [max(1, budget // size) for size in sizes], sizes))

    def _bytes(self, op: Paged | Recurrent) -> int:
        return op.page_bytes(self.type) if isinstance(op, Paged) else round_up(4 * op.state_floats, 64)


class DeviceCacheMap:
    """As `CacheMap`, for the torch back end."""

    def __init__(self, program: Program, kv_cache_dtype: str) -> None:
        if kv_cache_dtype not in ("f16", "f32"):
            raise ConfigError(f"kv_cache_dtype {kv_cache_dtype} needs the native back end; with torch, use f16 or f32")
        self.fp32 = kv_cache_dtype == "f32"
        reaches, self.places, sizes = _lay_out(program, lambda op: self._bytes(op) or _ALIGNMENT)
        self.layout = CacheLayout(PAGE_TOKENS, reaches, tuple(sizes[:-1]), sizes[-1])

    def shares(self, ops: Iterable[Op]) -> tuple[int, ...]:
        """Their bytes in a slot of each pool."""
        sizes = [0] * len(self.layout.slot_bytes)
        for op in dict.fromkeys(_keepers(ops).values()):
            sizes[self.places[op][0]] += self._bytes(op)
        return tuple(sizes)

    def _bytes(self, op: Paged | Recurrent) -> int:
        size = op.device_page_bytes(4 if self.fp32 else 2) if isinstance(op, Paged) else 4 * op.state_floats
        return round_up(size, _ALIGNMENT)


def reaches_of(program: Program) -> tuple[Reach, ...]:
    return tuple(dict.fromkeys(op.reach for op in _keepers(program.body).values() if isinstance(op, Paged)))


def _keepers(ops: Iterable[Op]) -> dict[Op, Paged | Recurrent]:
    """For each operation that uses the cache, the one that stores what it reads."""
    first: dict[object, Paged | Recurrent] = {}
    users = (op for op in ops if isinstance(op, Paged | Recurrent))
    return {op: first.setdefault(op.keys if isinstance(op, Paged) else op, op) for op in users}


def _lay_out(
    program: Program, size_of: Callable[[Paged | Recurrent], int]
) -> tuple[tuple[Reach, ...], dict[Op, tuple[int, int]], list[int]]:
    """A slot holds the share of every layer of its pool, so that it is copied or given back in one piece."""
    reaches = reaches_of(program)
    places: dict[Op, tuple[int, int]] = {}
    sizes = [0] * (len(reaches) + 1)
    for op, keeper in _keepers(program.body).items():
        pool = reaches.index(keeper.reach) if isinstance(keeper, Paged) else len(reaches)
        if op is keeper:
            places[op] = pool, sizes[pool]
            sizes[pool] += size_of(keeper)
        places[op] = places[keeper]
    return reaches, places, sizes
