"""Which tokens run in the next step: one token budget for decoding and prefill together."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, islice

from stoker.engine.cache.blocks import BlockTable, Cache, CacheLimit
from stoker.engine.cache.prefix_tree import common_length

# Recurrent state is also saved this often, for prompts that carry no marks.
_SNAPSHOT_INTERVAL = 512


@dataclass(eq=False)
class SharedPrefix:
    """The first `length` tokens of several sequences. The `leader` computes them and leaves a copy in `block_table`.

    That is kept while any is `waiting` to fork from it, so nothing depends on the prefix cache.
    """

    length: int
    waiting: set["Sequence"]
    leader: "Sequence | None" = None
    block_table: BlockTable | None = None


@dataclass(eq=False)
class Sequence:
    """Tokens to compute. `block_table` is None while it waits.

    Logits are needed from position `logits_from`, so no more than that can come from the cache. `marks` are the
    positions worth a snapshot, and so is its end if it is `resumable`. A token that is `awaited` is still being drawn,
    but can be scheduled already. One that is `lasting` is worth a place on disk.

    The tokens of a `bidirectional` span see one another, so a chunk that has any of them has no others, and ends with
    the span. It may start within one, whose first tokens then come from the cache.
    """

    tokens: list[int]
    adapter: int = -1
    logits_from: int | None = None
    marks: set[int] = field(default_factory=set)
    block_table: BlockTable | None = None
    cached_tokens: int | None = None
    prefix: SharedPrefix | None = None
    resumable: bool = True
    lasting: bool = False
    salt: bytes = b""
    place: int = 0  # in line: the lowest goes first
    awaited: bool = False
    bidirectional: list[range] = field(default_factory=list)  # in order

    @property
    def root(self) -> tuple[int, bytes]:
        """Sequences share prefixes only under the same one."""
        return self.adapter, self.salt

    @property
    def computed(self) -> int:
        return self.block_table.computed if self.block_table else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) + self.awaited - (self.block_table.computed if self.block_table else 0)

    @property
    def due(self) -> int:
        """What it may compute in one step."""
        due = self.prefix.length - self.computed if self.prefix and self.prefix.leader is self else self.pending
        for span in self.bidirectional:
            if self.computed < span.stop:
                return min(due, (span.stop if self.computed in span else span.start) - self.computed)
        return due

    @property
    def indivisible(self) -> bool:
        """Whether it must compute all that is `due`, or nothing."""
        return any(self.computed in span for span in self.bidirectional)

    @property
    def blocked(self) -> bool:
        return bool(self.prefix and self.prefix.leader)

    @property
    def reusable(self) -> int:
        last = len(self.tokens) - 1
        most = last if self.logits_from is None else min(self.logits_from, last)
        return next((span.start for span in self.bidirectional if most in span), most)


class Scheduler:
    """`max_sequences` and `chunk` bound the sequences and the prefill tokens of a step, and fall while memory is short.

    `stranded` has the sequences that the cache cannot hold even alone. It is for the caller to remove them.
    A model that is not `causal` gets each sequence in one step.
    """

    def __init__(self, cache: Cache, max_sequences: int, max_tokens: int, causal: bool = True) -> None:
        self.cache, self.causal = cache, causal
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._reached = 0  # the furthest place that has been admitted
        self._refused: Sequence | None = None  # trying costs a copy, so it tries again only once another has left
        self.max_sequences, self.chunk, self.max_tokens = min(max_sequences, max_tokens), max_tokens, max_tokens
        self.stranded: list[Sequence] = []
        self._prefixes: list[SharedPrefix] = []  # those with a leader or a block table
        self.on_leave: Callable[[Sequence], None] = lambda _: None

    def __bool__(self) -> bool:
        return bool(self.running or (self.waiting and self.cache.limit.running))

    def add(self, sequence: Sequence, turn: int = 0) -> None:
        """Clients take turns, so one with thousands of prompts does not hold up the next."""
        sequence.place = self._reached + 1 + turn
        insort(self.waiting, sequence, key=lambda each: each.place)

    def limit(self, limit: CacheLimit) -> None:
        if limit.running > 2 * self.cache.limit.running:  # a little more room would only see it preempted again
            self._refused = None
        self.cache.limit = limit
        self.cache.trim()

    def add_group(self, sequences: list[Sequence]) -> None:
        """Those of one root compute their common prefix once."""
        for turn, sequence in enumerate(sequences):
            self.add(sequence, turn)
        for root in {each.root for each in sequences}:
            alike = [each for each in sequences if each.root == root]
            texts = [each.tokens for each in alike]
            length = min(common_length(min(texts), max(texts)), *(each.reusable for each in alike))
            if self.causal and length and len(alike) > 1:
                prefix = SharedPrefix(length, set(alike))
                for each in alike:
                    each.prefix = prefix

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences and how many tokens of each, with room made for them."""
        while len(self.running) > self.max_sequences:
            self.preempt(self.running[-1])
        while self.cache.over_limit and len(self.running) > bool(self.cache.limit.running):
            self.preempt(youngest := self.running[-1])
            self._refused = youngest if self.running else None
            self.cache.trim()
        for prefix in self._prefixes[:]:
            self._tend(prefix)
        self._admit()
        counts = self._share_budget()
        step = [(sequence, count) for sequence, count in counts.items() if count and self._make_room(sequence, count)]
        if self.cache.layout.state_bytes:
            for sequence, count in step:
                if count > 1 or sequence.computed + 1 in sequence.marks:
                    self._plan_snapshots(sequence, count)
        return step

    def advance(self, sequence: Sequence, count: int, guesses: int = 0) -> None:
        """After any `guesses`, `settle` must follow."""
        block_table = sequence.block_table
        assert block_table
        block_table.computed += count + guesses
        if count > 1 or block_table.snapshots:
            self.cache.publish(sequence.root, sequence.tokens, block_table)
        if not guesses and self.cache.windows:
            self.cache.slide(block_table)

    def settle(self, sequence: Sequence) -> None:
        """Takes back the guesses that did not become its tokens."""
        assert sequence.block_table
        self.cache.settle(sequence.block_table, len(sequence.tokens) - 1)
        self.cache.slide(sequence.block_table)

    def abandon_step(self, sequence: Sequence) -> None:
        """Pages are only appended to, but a step that failed may have left a recurrent state half updated."""
        assert sequence.block_table
        if self.cache.layout.state_bytes:
            self.preempt(sequence, reusable=False)
        else:
            self.cache.settle(sequence.block_table, sequence.computed)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Starts `child` from what `parent` has computed or, if there is no room, puts it first in line."""
        if parent.block_table and len(self.running) < self.max_sequences:
            child.block_table = self.cache.fork(parent.block_table)
        if child.block_table:
            self.running.append(child)
        else:
            self.waiting.appendleft(child)

    def remove(self, sequence: Sequence, *, reusable: bool = True) -> None:
        if prefix := sequence.prefix:
            prefix.waiting.discard(sequence)
            if prefix.leader is sequence or not prefix.waiting:
                self._release(prefix)
        if sequence.block_table is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._refused = None
        if reusable:
            self.cache.publish(sequence.root, sequence.tokens, sequence.block_table, last=sequence.resumable)
            self.save(sequence)
        self.cache.close(sequence.block_table)
        sequence.block_table = None
        self.on_leave(sequence)

    def save(self, sequence: Sequence) -> None:
        """Its marks, its end, and the last regular snapshot of its prompt, for one that differs only at the end."""
        if sequence.lasting:
            regular = min(max(sequence.marks), sequence.computed) // _SNAPSHOT_INTERVAL * _SNAPSHOT_INTERVAL
            lengths = (min(each, sequence.computed) for each in (*sequence.marks, regular, sequence.computed))
            self.cache.save(sequence.root, sequence.tokens, lengths)

    def preempt(self, sequence: Sequence, *, reusable: bool = True) -> None:
        self.remove(sequence, reusable=reusable)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        if sequence.prefix:
            sequence.prefix.waiting.add(sequence)

    def _admit(self) -> None:
        vacancies = self.max_sequences - len(self.running)
        if not vacancies or not self.waiting or not self.cache.limit.running:
            return
        if self.running and self.cache.over_limit:
            return
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        # Forks and whole texts come in crowds. They take no memory until a step has room for them.
        crowd = [each for each in prefilling if each.prefix and not each.blocked] if self.causal else self.running
        room = self.chunk - sum(each.pending for each in crowd)
        for sequence in list(islice((each for each in self.waiting if not each.blocked), vacancies)):
            if sequence is self._refused or (not self.causal and self.running and sequence.pending > room):
                return
            if sequence.blocked or (sequence.prefix and sequence.prefix.block_table and room <= 0):
                continue
            if any(self._should_wait_for(sequence, other) for other in prefilling):
                continue
            if not self._start(sequence):
                return
            prefilling.append(sequence)
            if not self.causal or (sequence.prefix and not sequence.blocked):
                room -= sequence.pending

    def _start(self, sequence: Sequence) -> bool:
        prefix, match = sequence.prefix, self.cache.match(sequence.root, sequence.tokens[: sequence.reusable])
        if prefix and prefix.block_table and match.length <= prefix.length:
            sequence.block_table = self.cache.fork(prefix.block_table)
        else:
            sequence.block_table = self.cache.open(match)
        if not sequence.block_table and not self.running:  # holding the prefix and its copy at once may not fit
            for each in self._prefixes[:]:
                self._release(each)
            self.cache.flush()
            sequence.block_table = self.cache.open(match := self.cache.match(sequence.root, ()))
            if not sequence.block_table:
                self.stranded.append(sequence)
                return False
        # Admitting more than can finish its prefill would only lead to preemption.
        if sequence.block_table and self.running and not self._can_finish([*self.running, sequence]):
            self.cache.close(sequence.block_table)
            sequence.block_table = None
        if not sequence.block_table:
            self._refused = sequence
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if not prefix or match.seen < prefix.length:
            sequence.marks.add(match.seen)  # prompts diverge here, and more may follow
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reached = max(self._reached, sequence.place)
        if prefix:
            prefix.waiting.remove(sequence)
            if not prefix.waiting:
                self._release(prefix)
            elif not prefix.block_table and sequence.computed <= prefix.length:
                prefix.leader = sequence
                self._prefixes.append(prefix)
                self._tend(prefix)
        return True

    def _tend(self, prefix: SharedPrefix) -> None:
        """Lets the leader go on once it has reached the end. If a copy finds no room, the next in line will lead."""
        leader = prefix.leader
        if leader and leader.block_table and leader.computed == prefix.length:
            prefix.leader, prefix.block_table = None, self.cache.fork(leader.block_table)
            if prefix.block_table:
                self.cache.publish(leader.root, leader.tokens, prefix.block_table, last=True)
            else:
                self._release(prefix)

    def _release(self, prefix: SharedPrefix) -> None:
        if prefix in self._prefixes:
            self._prefixes.remove(prefix)
        if prefix.block_table:
            self.cache.close(prefix.block_table)
            self._refused = None
        prefix.leader = prefix.block_table = None

    def _should_wait_for(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether `other` is about to compute a page of the same prefix."""
        end = other.computed + self.cache.layout.page_tokens
        if not self.cache.reuses or sequence.root != other.root:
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
            assert sequence.block_table
            length = len(sequence.tokens) + 1
            for group, (reach, table) in enumerate(zip(layout.reaches, sequence.block_table.tables, strict=True)):
                pages[group] += min(layout.pages(length) - len(table), layout.peak_pages(reach, length, self.chunk))
        return self.cache.has_room(pages)

    def _share_budget(self) -> dict[Sequence, int]:
        if not self.causal:
            totals = zip(self.running, accumulate(sequence.pending for sequence in self.running), strict=True)
            return {each: each.pending * (total <= self.chunk or each is self.running[0]) for each, total in totals}
        counts = {sequence: int(sequence.pending == 1) for sequence in self.running}
        prefilling = [sequence for sequence, count in counts.items() if not count and sequence.pending]
        if not prefilling:
            return counts
        decoding = sum(counts.values())
        # Streams wait for the whole step, so they share it with less prefill.
        streams = any(count and each.logits_from is None for each, count in counts.items())
        budget = min(self.chunk, self.max_tokens - decoding, max(1, self.max_tokens // (4 if streams else 1)))
        # The oldest gets half, so that it is never starved; then short prompts go first.
        oldest = prefilling[0]
        if oldest.indivisible:  # it may take more than the budget, and even the room of the youngest streams
            for sequence in [each for each, count in counts.items() if count][self.max_tokens - oldest.due :]:
                counts[sequence] = 0
        counts[oldest] = oldest.due if oldest.indivisible else min(oldest.due, -(-budget // 2))
        budget = max(0, budget - counts[oldest])
        for sequence in sorted(prefilling, key=lambda each: each.due - counts[each]):
            if sequence.indivisible and sequence.due > budget:
                continue
            more = min(budget, sequence.due - counts[sequence])
            counts[sequence] += more
            budget -= more
        return counts

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempts the youngest until there is room, or until that is `sequence` itself."""
        while sequence.block_table and not self.cache.grow(sequence.block_table, sequence.block_table.computed + count):
            if len(self.running) > 1:
                self.preempt(self.running[-1])
            elif held := [prefix for prefix in self._prefixes if prefix.block_table]:
                self._release(held[-1])
            else:
                self.stranded.append(sequence)
                return False
        return sequence.block_table is not None

    def _plan_snapshots(self, sequence: Sequence, count: int) -> None:
        assert sequence.block_table
        positions = range(sequence.computed + count, sequence.computed, -1)
        marked = [position for position in positions if position in sequence.marks]
        regular = [position for position in positions if position % _SNAPSHOT_INTERVAL == 0 and count > 1]
        # Most useful first, as the budget may not hold them all.
        for position in dict.fromkeys(marked + regular):
            self.cache.plan_snapshot(sequence.block_table, position)
        sequence.block_table.snapshots.sort()
