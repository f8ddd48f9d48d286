"""One cache: the pages and recurrent state of running sequences, and the prefixes that they leave behind."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from stoker.backends.runner import NO_PAGE, CacheMemory
from stoker.engine.cache.disk import SHORTEST, DiskCache, EntryNames
from stoker.engine.cache.prefix_tree import Match, PrefixTree
from stoker.engine.cache.slots import SlotPool
from stoker.graph.cache import CacheLayout
from stoker.planning.memory_plan import MemoryPlan


@dataclass(frozen=True)
class CacheBudget:
    """Bytes in all, of which idle pages may take `idle` and snapshots `snapshots`. No `idle` means no reuse.

    `slots` bounds each pool, where their sizes are fixed.
    """

    total: int
    idle: int
    snapshots: int = 0
    slots: tuple[int, ...] | None = None

    @classmethod
    def of(cls, plan: MemoryPlan) -> "CacheBudget":
        return cls(plan.cache_bytes, plan.idle_bytes, plan.snapshot_bytes, plan.pool_slots)


class CacheLimit(NamedTuple):
    """Bytes within the budget, while other models need the memory. `running` of 0 stops every sequence.

    Any other leaves the oldest sequence what it needs, so that it always finishes.
    """

    running: int = sys.maxsize
    idle: int = sys.maxsize


@dataclass(eq=False, slots=True)
class BlockTable:
    """What one sequence holds. Its first `computed` tokens are in there.

    Pages are only ever appended to, and a partly filled one is copied before it is shared, so no write needs a check.
    """

    tables: list[list[int]]
    state: int = -1
    computed: int = 0
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # (position, slot), not yet in the tree
    undo: list[tuple[int, int]] = field(default_factory=list)  # the same, for positions that it may go back to


class Cache:
    def __init__(
        self, layout: CacheLayout, memory: CacheMemory, budget: CacheBudget, disk: DiskCache | None = None
    ) -> None:
        self.layout, self.budget, self.limit, self.disk = layout, budget, CacheLimit(), disk
        capacities = budget.slots or [budget.total // size for size in layout.slot_bytes]
        self._all = [SlotPool(index, size, memory, capacities[index]) for index, size in enumerate(layout.slot_bytes)]
        self._pools = self._all[: len(layout.reaches)]
        self._states = self._all[-1] if self._all else SlotPool(0, 1, memory, 0)  # an encoder has no pools
        self.windows = [(group, reach) for group, reach in enumerate(layout.reaches) if reach.window]
        self._tree = PrefixTree(layout, self._all or [self._states])
        for index, pool in enumerate(self._all):
            if disk:
                pool.before_free = partial(disk.before_free, index)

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

    @property
    def over_limit(self) -> bool:
        return self.limit.running < self.budget.total and self.budget.total - self.available_bytes > self.limit.running

    def has_room(self, pages: Sequence[int], states: int = 0) -> bool:
        """Whether so many more pages of each group, and states, would fit once all that is idle had gone."""
        wanted = list(zip(self._all, (*pages, states), strict=False))
        fit = all(count <= pool.available for pool, count in wanted)
        return fit and sum(count * pool.slot_bytes for pool, count in wanted) <= self.available_bytes

    def match(self, key: Hashable, tokens: Sequence[int]) -> Match:
        """What the disk has beyond the tree is read into it first."""
        match = self._tree.match(key, tokens)
        if self.disk and len(tokens) >= SHORTEST:
            names = self.disk.names(key, tokens)
            if length := self.disk.find(names, len(tokens), match.length):
                self._load(self.disk, names, key, tokens[:length], match)
                return self._tree.match(key, tokens)
        return match

    def save(self, key: Hashable, tokens: Sequence[int], lengths: Iterable[int]) -> None:
        """Has the disk keep what was published of `tokens`, for later prompts that share one of `lengths`."""
        if self.disk and len(tokens) >= SHORTEST:
            self.disk.save(self.disk.names(key, tokens), lengths, lambda end: self._tree.match(key, tokens[:end]))

    def open(self, match: Match) -> BlockTable | None:
        """A block table that starts with the matched prefix, or None if there is no room."""
        tables = [[node.pages[group] for node in match.nodes] for group in range(len(self._pools))]
        return self.fork(BlockTable(tables, -1 if match.snapshot is None else match.snapshot, match.length))

    def fork(self, source: BlockTable) -> BlockTable | None:
        length, size = source.computed, self.layout.page_tokens
        shared = BlockTable([], source.state if source.state < 0 else self._states.hold(source.state), length)
        for pool, reach, table in zip(self._pools, self.layout.reaches, source.tables, strict=True):
            first = reach.first_key(length) // size
            shared.tables.append(
                [NO_PAGE] * first + [pool.hold(page) for page in table[first : self.layout.pages(length)]]
            )
        unfinished = length % size > 0
        if not self._make_room(unfinished, 1):
            self.close(shared)
            return None
        if unfinished:
            for pool, table in zip(self._pools, shared.tables, strict=True):
                table[-1] = _private_copy(pool, table[-1])
        if self.layout.state_bytes:
            shared.state = _private_copy(self._states, shared.state) if length else self._states.allocate()
        return shared

    def grow(self, block_table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        if not block_table.tables or length <= len(block_table.tables[0]) * self.layout.page_tokens:
            return True
        missing = self.layout.pages(length) - len(block_table.tables[0])
        if not self._make_room(missing, 0):
            return False
        for pool, table in zip(self._pools, block_table.tables, strict=True):
            table += (pool.allocate() for _ in range(missing))
        return True

    def plan_snapshot(self, block_table: BlockTable, position: int) -> None:
        """Sets a slot aside for the state before `position`, if one can be spared."""
        size = self.layout.state_bytes
        if not self.reuses or (len(block_table.snapshots) + 1) * size > self.budget.snapshots:
            return
        self._trim_snapshots(len(block_table.snapshots) + 1)
        if self._make_room(0, 1):
            block_table.snapshots.append((position, self._states.allocate()))

    def grow_by_guess(self, block_table: BlockTable, position: int) -> bool:
        """Makes room for a token at `position` that `settle` may take back, or changes nothing."""
        new_page = bool(block_table.tables) and len(block_table.tables[0]) < self.layout.pages(position + 1)
        if (new_page or self.layout.state_bytes) and not self._make_room(new_page, 1):
            return False
        self.grow(block_table, position + 1)
        if self.layout.state_bytes:
            block_table.undo.append((position, self._states.allocate()))
            # These come and go at every step, and faulting one in costs more than a token.
            self._states.warm_slots = max(self._states.warm_slots, len(block_table.undo))
        return True

    def settle(self, block_table: BlockTable, length: int) -> None:
        """Keeps the first `length` tokens, and frees what was set aside for more. Nothing may have slid meanwhile."""
        while block_table.undo:
            position, slot = block_table.undo.pop()
            if position == length < block_table.computed:
                block_table.state, slot = slot, block_table.state
            self._states.release(slot)
        block_table.computed = length
        for pool, table in zip(self._pools, block_table.tables, strict=True):
            while len(table) > self.layout.pages(length):
                pool.release(table.pop())

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def publish(self, key: Hashable, tokens: Sequence[int], block_table: BlockTable, *, last: bool = False) -> None:
        """Offers what has been computed to later prompts. The `last` time, the live state becomes a snapshot."""
        if not self.reuses or not block_table.computed:
            return
        if last and self.layout.state_bytes:
            block_table.snapshots.append((block_table.computed, self._states.hold(block_table.state)))
        self._tree.insert(key, tokens[: block_table.computed], block_table.tables, block_table.snapshots)
        self._release_snapshots(block_table)

    def slide(self, block_table: BlockTable) -> None:
        """Lets go of pages that no later token will see."""
        for group, reach in self.windows:
            pool, table = self._pools[group], block_table.tables[group]
            index = reach.first_key(block_table.computed) // self.layout.page_tokens - 1
            while index >= 0 and table[index] != NO_PAGE:
                pool.release(table[index])
                table[index] = NO_PAGE
                index -= 1

    def close(self, block_table: BlockTable) -> None:
        for pool, table in zip(self._pools, block_table.tables, strict=True):
            for page in table:
                if page != NO_PAGE:
                    pool.release(page)
            table.clear()
        if block_table.state >= 0:
            self._states.release(block_table.state)
        self._release_snapshots(block_table)
        self.settle(block_table, 0)
        block_table.state = -1

    def trim(self) -> None:
        """Brings what is idle within its budgets."""
        while self.idle_page_bytes > self.budget.idle and self._tree.evict_pages():
            pass
        self._trim_snapshots(0)
        if self.limit.idle < self.budget.total:
            self.flush(self.limit.idle)

    def flush(self, kept_bytes: int = -1) -> None:
        while self.idle_bytes > kept_bytes and (self._tree.evict_pages() or self._tree.evict_snapshot()):
            pass

    def _load(self, disk: DiskCache, names: EntryNames, key: Hashable, tokens: Sequence[int], known: Match) -> None:
        """Publishes `tokens`, unless room is short or an entry is damaged."""
        layout, length = self.layout, len(tokens)
        tables = [[NO_PAGE] * layout.pages(length) for _ in self._pools]
        for group, (pool, reach) in enumerate(zip(self._pools, layout.reaches, strict=True)):
            for page in range(reach.first_key(length) // layout.page_tokens, known.length // layout.page_tokens):
                tables[group][page] = pool.hold(known.nodes[page].pages[group])
        loaded, parts = BlockTable(tables, computed=length), list(disk.parts(length, known.length))
        try:
            if not self._make_room_for([sum(pool == group for pool, _ in parts) for group in range(len(tables))], 1):
                return
            sound = True
            for index, end in parts:
                slot = self._all[index].allocate()
                if index < len(tables):
                    tables[index][layout.pages(end) - 1] = slot
                else:
                    loaded.state = slot
                sound &= disk.load(names(index, end), index, slot)  # it goes on, so that all damage is cleared at once
            if sound:
                self.publish(key, tokens, loaded, last=True)
        finally:
            self.close(loaded)

    def _release_snapshots(self, block_table: BlockTable) -> None:
        while block_table.snapshots:
            self._states.release(block_table.snapshots.pop()[1])

    def _trim_snapshots(self, coming: int) -> None:
        while (
            self._tree.snapshots + coming
        ) * self.layout.state_bytes > self.budget.snapshots and self._tree.evict_snapshot():
            pass

    def _make_room(self, pages: int, states: int) -> bool:
        """For `pages` in every group, and for `states` if the model has any."""
        return self._make_room_for([pages] * len(self._pools), states)

    def _make_room_for(self, pages: Sequence[int], states: int) -> bool:
        if not self.has_room(pages, states):
            return False
        wanted = list(zip(self._pools, pages, strict=True))
        while any(len(pool) + count > pool.capacity for pool, count in wanted) and self._tree.evict_pages():
            pass
        states *= bool(self.layout.state_bytes)
        while len(self._states) + states > self._states.capacity and self._tree.evict_snapshot():
            pass
        size = sum(count * pool.slot_bytes for pool, count in wanted) + states * self.layout.state_bytes
        while self.used_bytes + size > self.budget.total and (self._tree.evict_pages() or self._tree.evict_snapshot()):
            pass
        return True


def _private_copy(pool: SlotPool, shared: int) -> int:
    own = pool.allocate()
    pool.copy(shared, own)
    pool.release(shared)
    return own
