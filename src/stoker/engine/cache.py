"""One cache: the pages and recurrent state of running sequences, and the prefixes that they leave behind."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from stoker.backends.runner import NO_PAGE, CacheLayout, CacheMemory
from stoker.engine.prefix_tree import Match, PrefixTree
from stoker.engine.slots import SlotPool


@dataclass(frozen=True)
class CacheBudget:
    """Bytes in all, of which idle pages may take `idle` and snapshots `snapshots`. No `idle` means no reuse."""

    total: int
    idle: int
    snapshots: int = 0


@dataclass(eq=False, slots=True)
class Holding:
    """What one sequence holds. Its first `computed` tokens are in there.

    Pages are only ever appended to, and a partly filled one is copied before it is shared, so no write needs a check.
    """

    tables: list[list[int]]
    state: int = -1
    computed: int = 0
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # (position, slot), not yet in the tree


class Cache:
    def __init__(self, layout: CacheLayout, memory: CacheMemory, budget: CacheBudget) -> None:
        self.layout, self.budget = layout, budget
        self._all = [SlotPool(index, size, memory) for index, size in enumerate(layout.slot_bytes)]
        self._pools, self._states = self._all[: len(layout.reaches)], self._all[-1]
        self._tree = PrefixTree(layout, self._all)

    @property
    def reuses(self) -> bool:
        return self.budget.idle > 0

    @property
    def used_bytes(self) -> int:
        return sum(len(pool) * pool.slot_bytes for pool in self._all)

    @property
    def idle_page_bytes(self) -> int:
        return sum(pool.idle * pool.slot_bytes for pool in self._pools)

    @property
    def idle_bytes(self) -> int:
        return sum(pool.idle * pool.slot_bytes for pool in self._all)

    @property
    def available_bytes(self) -> int:
        return self.budget.total - sum((len(pool) - pool.idle) * pool.slot_bytes for pool in self._all)

    def match(self, key: Hashable, tokens: Sequence[int]) -> Match:
        return self._tree.match(key, tokens)

    def open(self, match: Match) -> Holding | None:
        """A holding that starts with the matched prefix, or None if there is no room."""
        tables = [[node.pages[group] for node in match.nodes] for group in range(len(self._pools))]
        return self.fork(Holding(tables, -1 if match.snapshot is None else match.snapshot, match.length))

    def fork(self, source: Holding) -> Holding | None:
        length, size = source.computed, self.layout.page_tokens
        shared = Holding([], source.state if source.state < 0 else self._states.hold(source.state), length)
        for pool, reach, table in zip(self._pools, self.layout.reaches, source.tables, strict=True):
            first = reach.first_key(length) // size
            shared.tables.append(
                [NO_PAGE] * first + [pool.hold(page) for page in table[first : self.layout.pages(length)]]
            )
        partial = length % size > 0
        if not self._make_room(self.layout.state_bytes + partial * sum(self.layout.page_bytes)):
            self.close(shared)
            return None
        if partial:
            for pool, table in zip(self._pools, shared.tables, strict=True):
                table[-1] = _private_copy(pool, table[-1])
        if self.layout.state_bytes:
            shared.state = _private_copy(self._states, shared.state) if length else self._states.allocate()
        return shared

    def grow(self, holding: Holding, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        missing = self.layout.pages(length) - len(holding.tables[0]) if holding.tables else 0
        if missing <= 0:
            return True
        if not self._make_room(missing * sum(self.layout.page_bytes)):
            return False
        for pool, table in zip(self._pools, holding.tables, strict=True):
            table += (pool.allocate() for _ in range(missing))
        return True

    def plan_snapshot(self, holding: Holding, position: int) -> None:
        """Sets a slot aside for the state before `position`, if one can be spared."""
        size = self.layout.state_bytes
        if (len(holding.snapshots) + 1) * size > self.budget.snapshots:
            return
        self._trim_snapshots(len(holding.snapshots) + 1)
        if self._make_room(size):
            holding.snapshots.append((position, self._states.allocate()))

    def publish(self, key: Hashable, tokens: Sequence[int], holding: Holding, *, last: bool = False) -> None:
        """Offers what has been computed to later prompts. The `last` time, the live state becomes a snapshot."""
        if not self.reuses or not holding.computed:
            return
        if last and self.layout.state_bytes:
            holding.snapshots.append((holding.computed, self._states.hold(holding.state)))
        self._tree.insert(key, tokens[: holding.computed], holding.tables, holding.snapshots)
        self._release_snapshots(holding)

    def slide(self, holding: Holding) -> None:
        """Lets go of pages that no later token will see."""
        for pool, reach, table in zip(self._pools, self.layout.reaches, holding.tables, strict=True):
            index = reach.first_key(holding.computed) // self.layout.page_tokens - 1
            while index >= 0 and table[index] != NO_PAGE:
                pool.release(table[index])
                table[index] = NO_PAGE
                index -= 1

    def close(self, holding: Holding) -> None:
        for pool, table in zip(self._pools, holding.tables, strict=True):
            for page in table:
                if page != NO_PAGE:
                    pool.release(page)
            table.clear()
        if holding.state >= 0:
            self._states.release(holding.state)
        self._release_snapshots(holding)
        holding.state = -1

    def trim(self) -> None:
        """Brings what is idle within its budgets."""
        while self.idle_page_bytes > self.budget.idle and self._tree.evict_pages():
            pass
        self._trim_snapshots(0)

    def flush(self) -> None:
        while self._tree.evict_pages() or self._tree.evict_snapshot():
            pass

    def _release_snapshots(self, holding: Holding) -> None:
        while holding.snapshots:
            self._states.release(holding.snapshots.pop()[1])

    def _trim_snapshots(self, coming: int) -> None:
        while (
            self._tree.snapshots + coming
        ) * self.layout.state_bytes > self.budget.snapshots and self._tree.evict_snapshot():
            pass

    def _make_room(self, size: int) -> bool:
        if size > self.available_bytes:
            return False
        while self.used_bytes + size > self.budget.total and (self._tree.evict_pages() or self._tree.evict_snapshot()):
            pass
        return True


def _private_copy(pool: SlotPool, shared: int) -> int:
    own = pool.allocate()
    pool.copy(shared, own)
    pool.release(shared)
    return own
