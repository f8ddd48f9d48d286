"""Which tokens run in the next step: one token budget for decoding and prefill together."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from stoker.engine.cache import Cache, Holding
from stoker.engine.prefix_tree import common_length

# Recurrent state is also saved this often, for prompts that carry no marks.
_SNAPSHOT_INTERVAL = 512


@dataclass(eq=False)
class Sequence:
    """Tokens to compute. `holding` is None while it waits.

    Logits are needed from position `logits_from`, so no more than that can come from the cache. `marks` are the
    positions worth a snapshot.
    """

    tokens: list[int]
    adapter: int = -1
    logits_from: int | None = None
    marks: set[int] = field(default_factory=set)
    holding: Holding | None = None
    cached_tokens: int | None = None

    @property
    def computed(self) -> int:
        return self.holding.computed if self.holding else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        last = len(self.tokens) - 1
        return last if self.logits_from is None else min(self.logits_from, last)


class Scheduler:
    def __init__(self, cache: Cache, max_sequences: int, max_tokens: int) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._refused: Sequence | None = None  # trying costs a copy, so it tries again only once another has left
        self._max_sequences, self._max_tokens = min(max_sequences, max_tokens), max_tokens

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences and how many tokens of each, with room made for them."""
        self._admit()
        counts = self._share_budget()
        step = []
        for sequence in list(self.running):
            if counts[sequence] and self._make_room(sequence, counts[sequence]):
                step.append((sequence, counts[sequence]))
        if self.cache.layout.state_bytes:
            for sequence, count in step:
                self._plan_snapshots(sequence, count)
        return step

    def advance(self, sequence: Sequence, count: int) -> None:
        holding = sequence.holding
        assert holding
        holding.computed += count
        if count > 1 or holding.snapshots:
            self.cache.publish(sequence.adapter, sequence.tokens, holding)
        self.cache.slide(holding)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Starts `child` from what `parent` has computed or, if there is no room, puts it first in line."""
        assert parent.holding
        if len(self.running) < self._max_sequences:
            child.holding = self.cache.fork(parent.holding)
        if child.holding:
            self.running.append(child)
        else:
            self.waiting.appendleft(child)

    def remove(self, sequence: Sequence, *, reusable: bool = True) -> None:
        if sequence.holding is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._refused = None
        if reusable:
            self.cache.publish(sequence.adapter, sequence.tokens, sequence.holding, last=True)
        self.cache.close(sequence.holding)
        sequence.holding = None

    def _admit(self) -> None:
        seats = self._max_sequences - len(self.running)
        if not seats or not self.waiting:
            return
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        for sequence in list(islice(self.waiting, seats)):
            if sequence is self._refused:
                return
            if any(self._should_wait_for(sequence, other) for other in prefilling):
                continue
            match = self.cache.match(sequence.adapter, sequence.tokens[: sequence.reusable])
            sequence.holding = self.cache.open(match)
            if not sequence.holding and not self.running:  # holding the prefix and its copy at once may not fit
                self.cache.flush()
                sequence.holding = self.cache.open(match := self.cache.match(sequence.adapter, ()))
            if not sequence.holding:
                return
            # Admitting more than can finish its prefill would only lead to preemption.
            if self.running and sum(map(self._bytes_to_come, [*self.running, sequence])) > self.cache.available_bytes:
                self.cache.close(sequence.holding)
                sequence.holding, self._refused = None, sequence
                return
            if sequence.cached_tokens is None:
                sequence.cached_tokens = match.length
            sequence.marks.add(match.seen)  # prompts diverge here, and more may follow
            self.waiting.remove(sequence)
            self.running.append(sequence)
            prefilling.append(sequence)

    def _should_wait_for(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether `other` is about to compute a page of the same prefix."""
        end = other.computed + self.cache.layout.page_tokens
        if not self.cache.reuses or sequence.adapter != other.adapter:
            return False
        if sequence.reusable < end or sequence.tokens[:end] != other.tokens[:end]:
            return False
        if self.cache.layout.state_bytes:
            other.marks.add(min(sequence.reusable, common_length(sequence.tokens, other.tokens)))
        return True

    def _bytes_to_come(self, sequence: Sequence) -> int:
        assert sequence.holding
        layout, total = self.cache.layout, 0
        for reach, size, table in zip(layout.reaches, layout.page_bytes, sequence.holding.tables, strict=True):
            new = layout.pages(len(sequence.tokens) + 1) - len(table)
            total += size * min(new, layout.peak_pages(reach, len(sequence.tokens) + 1, self._max_tokens))
        return total

    def _share_budget(self) -> dict[Sequence, int]:
        counts = {sequence: int(sequence.pending == 1) for sequence in self.running}
        prefilling = [sequence for sequence, count in counts.items() if not count]
        if not prefilling:
            return counts
        decoding = len(counts) - len(prefilling)
        # Streams wait for the whole step, so they share it with less prefill.
        budget = min(self._max_tokens - decoding, max(1, self._max_tokens // 4)) if decoding else self._max_tokens
        # The oldest gets half, so that it is never starved; then short prompts go first.
        counts[prefilling[0]] = min(prefilling[0].pending, -(-budget // 2))
        budget -= counts[prefilling[0]]
        for sequence in sorted(prefilling, key=lambda each: each.pending - counts[each]):
            more = min(budget, sequence.pending - counts[sequence])
            counts[sequence] += more
            budget -= more
        return counts

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempts the youngest until there is room, or until that is `sequence` itself."""
        while sequence.holding and not self.cache.grow(sequence.holding, sequence.computed + count):
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        return sequence.holding is not None

    def _plan_snapshots(self, sequence: Sequence, count: int) -> None:
        assert sequence.holding
        positions = range(sequence.computed + count, sequence.computed, -1)
        marked = [position for position in positions if position in sequence.marks]
        regular = [position for position in positions if position % _SNAPSHOT_INTERVAL == 0 and count > 1]
        # Most useful first, as the budget may not hold them all.
        for position in dict.fromkeys(marked + regular):
            self.cache.plan_snapshot(sequence.holding, position)
        sequence.holding.snapshots.sort()
