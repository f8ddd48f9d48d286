"""The cache on disk: long prefixes, a slot to an entry, named by the tokens that lead to it.

It copies slots without knowing what is in them. A slot that is to be saved is copied out when the engine is idle, or
just before it is freed.
"""

import hashlib
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache

from stoker.backends.runner import SlotBytes
from stoker.engine.cache.prefix_tree import Match
from stoker.engine.cache.store import Store
from stoker.graph.cache import CacheLayout

SHORTEST = 1024  # tokens
_LEAST_GAIN = 128  # tokens, since each place to resume from may cost a whole recurrent state
_IDLE_BACKLOG, _MOST_BACKLOG = 16 << 20, 256 << 20  # the first is short, so that a new request finds the cores free
_SHARE_FOR_ONE = 0.85  # of the store, so that a prefix's end does not push out its start
_CLOSE_SECONDS = 5.0


class EntryNames:
    """For one text: the name of a pool's slot that ends after so many tokens."""

    def __init__(self, root: Hashable, tokens: Sequence[int], page_tokens: int) -> None:
        self._tokens, self._size = tokens, page_tokens
        self._chain = [_digest("", root)]

    def __call__(self, pool: int, end: int) -> str:
        tokens, size, chain = self._tokens, self._size, self._chain
        for start in range((len(chain) - 1) * size, end - size + 1, size):
            chain.append(_digest(chain[-1], tokens[start : start + size]))
        pages, rest = divmod(end, size)
        return f"{_digest(chain[pages], tokens[end - rest : end]) if rest else chain[pages]}-{pool}"


class DiskCache:
    def __init__(self, layout: CacheLayout, memory: SlotBytes, store: Store) -> None:
        self._layout, self._memory, self.store = layout, memory, store
        self._unsaved: dict[tuple[int, int], dict[str, int]] = {}  # by pool and slot: its names, and their last use
        most = store.size * _SHARE_FOR_ONE
        self._longest = bisect_right(range(1, 1 << 31), most, key=lambda tokens: layout.peak_bytes(tokens, 1))

    @property
    def unsaved(self) -> bool:
        return bool(self._unsaved)

    def names(self, root: Hashable, tokens: Sequence[int]) -> EntryNames:
        self.store.open()
        return EntryNames(root, tokens, self._layout.page_tokens)

    def parts(self, length: int, known: int = 0) -> Iterator[tuple[int, int]]:
        """The pool and end of each slot that resuming at `length` needs, beside the full pages of `known` tokens."""
        layout, size = self._layout, self._layout.page_tokens
        if layout.state_bytes:
            yield len(layout.reaches), length
        for group, reach in enumerate(layout.reaches):
            for page in range(max(known, reach.first_key(length)) // size, layout.pages(length)):
                yield group, min(length, (page + 1) * size)

    def find(self, names: EntryNames, length: int, known: int) -> int:
        """The most tokens, up to `length`, from which it can resume. 0 if that gains too little on `known`."""
        least = max(SHORTEST, known + _LEAST_GAIN)
        return self._find(range(least, length + 1), known, lambda *part: names(*part) in self.store)

    def load(self, name: str, pool: int, slot: int) -> bool:
        if (data := self.store.read(name, self._layout.slot_bytes[pool])) is not None:
            self._memory.write_slot(pool, slot, data)
        return data is not None

    def save(self, names: EntryNames, lengths: Iterable[int], match: Callable[[int], Match]) -> None:
        """Makes it possible to resume near each of `lengths`, as far as the prefix tree's `match` has the slots."""
        layout, now, used = self._layout, time.time_ns(), dict[str, int]()
        waiting = {name: each for each in self._unsaved.values() for name in each}
        stored = cache(self.store.__contains__)

        def has(pool: int, end: int) -> bool:
            return (name := names(pool, end)) in waiting or stored(name)

        for length in sorted({self._rounded(min(each, self._longest)) for each in lengths}):
            if length < SHORTEST or (found := match(length)).length < SHORTEST:
                continue
            near = self._find(range(max(SHORTEST, found.length - _LEAST_GAIN + 1), found.length + 1), 0, has)
            for pool, end in self.parts(near or found.length):
                name = names(pool, end)
                used[name] = now - 1000 * end  # a prefix's end is deleted before its start
                if not has(pool, end):
                    paged = pool < len(layout.reaches)
                    slot = found.nodes[layout.pages(end) - 1].pages[pool] if paged else found.snapshot
                    assert slot is not None
                    waiting[name] = self._unsaved.setdefault((pool, slot), {})
                if name in waiting:
                    waiting[name][name] = used[name]
        self.store.touch(used)

    def before_free(self, pool: int, slot: int) -> None:
        """A disk that is far behind loses the slot, so that no step waits for it."""
        if (names := self._unsaved.pop((pool, slot), None)) and self.store.backlog < _MOST_BACKLOG:
            try:
                data = self._memory.read_slot(pool, slot)
            except MemoryError:
                return
            for name, used in names.items():
                self.store.put(name, data, used)

    def save_one(self) -> bool:
        """Returns False if there is none, or if the disk is still busy."""
        if ready := self.unsaved and self.store.backlog < _IDLE_BACKLOG:
            self.before_free(*next(iter(self._unsaved)))
        return ready

    def forget_unsaved(self) -> None:
        self._unsaved.clear()
        self.store.forget_queued()

    def close(self, *, saving: bool) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        try:
            while saving and self.unsaved and time.monotonic() < deadline:
                if not self.save_one():
                    time.sleep(0.002)
        finally:
            self.store.close(max(0, deadline - time.monotonic()))

    def _rounded(self, length: int) -> int:
        """Without a state, the end of any page will do, and serves more prompts."""
        return length if self._layout.state_bytes else length - length % self._layout.page_tokens

    def _find(self, lengths: range, known: int, has: Callable[[int, int], bool]) -> int:
        layout, size, has = self._layout, self._layout.page_tokens, cache(has)
        whole = [group for group, reach in enumerate(layout.reaches) if not reach.window]
        reached = known - known % size
        while reached + size < lengths.stop and all(has(group, reached + size) for group in whole):
            reached += size
        last = self._rounded(min(lengths.stop, reached + size) - 1)
        for length in range(last, lengths.start - 1, -1 if layout.state_bytes else -size):
            if all(has(*part) for part in self.parts(length, known)):
                return length
        return 0


def _digest(before: str, more: object) -> str:
    return hashlib.sha256(f"{before}{more!r}".encode()).hexdigest()[:32]
