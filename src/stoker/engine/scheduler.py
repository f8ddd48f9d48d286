"""Which tokens run in the next step: one token budget for decoding and prefill together."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, islice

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
    """`seats` and `chunk` bound the sequences and the prefill tokens of a step, and fall while memory is short.

    `stranded` has the sequences that the cache cannot hold even alone. It is for the caller to remove them.
    A model that is not `causal` gets each sequence in one step.
    """

    def __init__(self, cache: Cache, max_sequences: int, max_tokens: int, causal: bool = True) -> None:
        self.cache, self.causal = cache, causal
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._refused: Sequence | None = None  # trying costs a copy, so it tries again only once another has left
        self.seats, self.chunk, self.max_tokens = min(max_sequences, max_tokens), max_tokens, max_tokens
        self.stranded: list[Sequence] = []
        self.on_leave: Callable[[Sequence], None] = lambda _: None

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences and how many tokens of each, with room made for them."""
        while len(self.running) > self.seats:
            self.preempt(self.running[-1])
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

    def advance(self, sequence: Sequence, count: int, guesses: int = 0) -> None:
        """After any `guesses`, `settle` must follow."""
        holding = sequence.holding
        assert holding
        holding.computed += count + guesses
        if count > 1 or holding.snapshots:
            self.cache.publish(sequence.adapter, sequence.tokens, holding)
        if not guesses:
            self.cache.slide(holding)

    def settle(self, sequence: Sequence) -> None:
        """Takes back the guesses that did not become its tokens."""
        assert sequence.holding
        self.cache.settle(sequence.holding, len(sequence.tokens) - 1)
        self.cache.slide(sequence.holding)

    def abandon_step(self, sequence: Sequence) -> None:
        """Pages are only appended to, but a step that failed may have left a recurrent state half updated."""
        assert sequence.holding
        if self.cache.layout.state_bytes:
            self.preempt(sequence, reusable=False)
        else:
            self.cache.settle(sequence.holding, sequence.computed)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Starts `child` from what `parent` has computed or, if there is no room, puts it first in line."""
        assert parent.holding
        if len(self.running) < self.seats:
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
        self.on_leave(sequence)

    def preempt(self, sequence: Sequence, *, reusable: bool = True) -> None:
        self.remove(sequence, reusable=reusable)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self) -> None:
        seats = self.seats - len(self.running)
        if not seats or not self.waiting:
            return
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        room = self.chunk - (0 if self.causal else sum(sequence.pending for sequence in self.running))
        for sequence in list(islice(self.waiting, seats)):
            if sequence is self._refused:
                return
            if not self.causal and (room := room - sequence.pending) < 0 and self.running:
                return
            if any(self._should_wait_for(sequence, other) for other in prefilling):
                continue
            match = self.cache.match(sequence.adapter, sequence.tokens[: sequence.reusable])
            sequence.holding = self.cache.open(match)
            if not sequence.holding and not self.running:  # holding the prefix and its copy at once may not fit
                self.cache.flush()
                sequence.holding = self.cache.open(match := self.cache.match(sequence.adapter, ()))
                if not sequence.holding:
                    self.stranded.append(sequence)
                    return
            # Admitting more than can finish its prefill would only lead to preemption.
            if sequence.holding and self.running and not self._can_finish([*self.running, sequence]):
                self.cache.close(sequence.holding)
                sequence.holding = None
            if not sequence.holding:
                self._refused = sequence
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

    def _can_finish(self, sequences: list[Sequence]) -> bool:
        layout = self.cache.layout
        pages = [0] * len(layout.reaches)
        for sequence in sequences:
            assert sequence.holding
            length = len(sequence.tokens) + 1
            for group, (reach, table) in enumerate(zip(layout.reaches, sequence.holding.tables, strict=True)):
                pages[group] += min(layout.pages(length) - len(table), layout.peak_pages(reach, length, self.chunk))
        return self.cache.has_room(pages)

    def _share_budget(self) -> dict[Sequence, int]:
        if not self.causal:
            totals = zip(self.running, accumulate(sequence.pending for sequence in self.running), strict=True)
            return {each: each.pending * (total <= self.chunk or each is self.running[0]) for each, total in totals}
        counts = {sequence: int(sequence.pending == 1) for sequence in self.running}
        prefilling = [sequence for sequence, count in counts.items() if not count]
        if not prefilling:
            return counts
        decoding = len(counts) - len(prefilling)
        # Streams wait for the whole step, so they share it with less prefill.
        budget = min(self.chunk, self.max_tokens - decoding, max(1, self.max_tokens // 4)) if decoding else self.chunk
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
            if len(self.running) == 1:
                self.stranded.append(sequence)
                return False
            self.preempt(self.running[-1])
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
