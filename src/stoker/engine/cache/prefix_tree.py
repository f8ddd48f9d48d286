"""A radix tree of computed prefixes. A node is one page of tokens; a prefix is found to the token."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary, proxy

from stoker.backends.runner import NO_PAGE
from stoker.engine.cache.slots import SlotPool
from stoker.graph.cache import CacheLayout

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """`pages` has one for each group, or NO_PAGE where a windowed group's has gone. Only a full node has children.

    `snapshots` are recurrent states within the next page, keyed by the tokens from this node's end to theirs.
    """

    parent: "Node | None"
    tokens: Tokens
    pages: list[int]
    children: dict[Tokens, "Node"] = field(default_factory=dict)
    snapshots: dict[Tokens, int] = field(default_factory=dict)
    order: list[Tokens] = field(default_factory=list)  # the children's keys, sorted; none is the start of another

    def neighbours(self, page: Tokens) -> list["Node"]:
        """The children that sort next to `page`. Of thousands, no other shares more of its start."""
        place = bisect_left(self.order, page)
        return [self.children[key] for key in self.order[max(place - 1, 0) : place + 1]]


@dataclass(frozen=True, slots=True)
class Match:
    """`length` tokens can be reused, from `nodes` and `snapshot`. The tree has seen the first `seen`."""

    length: int = 0
    nodes: Sequence[Node] = ()
    snapshot: int | None = None
    seen: int = 0


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixTree:
    def __init__(self, layout: CacheLayout, pools: Sequence[SlotPool]) -> None:
        self._layout, self._size = layout, layout.page_tokens
        self._pools, self._states = pools[: len(layout.reaches)], pools[-1]
        self._roots: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()  # each lasts while it holds anything
        self._nodes: dict[Node, None] = {}  # in order, so that eviction is repeatable
        self._owners: list[dict[int, Node]] = [{} for _ in self._pools]  # by page
        # Least recently used first. A node that eviction finds in use leaves this queue, so that it is not looked at
        # for every page. It comes back when a page of its own turns idle, or when its last child goes.
        self._queue: OrderedDict[Node, None] = OrderedDict()
        self._snapshots: OrderedDict[tuple[Node, Tokens], None] = OrderedDict()
        # Windowed pages that only a prompt which diverges earlier could use, and a queue of them in the same way.
        self._outside_window: set[tuple[Node, int]] = set()
        self._outside_queue: OrderedDict[tuple[Node, int], None] = OrderedDict()
        for group, pool in enumerate(self._pools):  # weakly, since a cycle would keep a closed engine's weights
            pool.on_idle = partial(PrefixTree._turned_idle, proxy(self), group)

    @property
    def snapshots(self) -> int:
        return len(self._snapshots)

    def match(self, key: Hashable, tokens: Sequence[int]) -> Match:
        if (root := self._roots.get(key)) is None:
            return Match()
        path, seen = [root], 0
        while seen < len(tokens):
            page = tuple(tokens[seen : seen + self._size])
            child = path[-1].children.get(page)
            child = child or max(path[-1].neighbours(page), key=lambda c: common_length(c.tokens, page), default=None)
            shared = common_length(child.tokens, page) if child else 0
            if child and shared:
                path.append(child)
                seen += shared
            if shared < self._size:
                break
        for length, snapshot in self._resumable_points(path, tokens, seen):
            nodes = path[1 : 1 + self._layout.pages(length)]
            if self._has_window(nodes, length):
                self._touch(nodes)
                if snapshot:
                    self._snapshots.move_to_end(snapshot)
                return Match(length, nodes, snapshot and snapshot[0].snapshots[snapshot[1]], seen)
        return Match(seen=seen)

    def insert(
        self, key: Hashable, tokens: Sequence[int], tables: Sequence[list[int]], snapshots: Sequence[tuple[int, int]]
    ) -> None:
        """Where the tree already has a full page of these tokens, `tables` is changed to share it."""
        path = [self._roots.setdefault(key, Node(None, (), []))]
        for index, start in enumerate(range(0, len(tokens), self._size)):
            page = tuple(tokens[start : start + self._size])
            path.append(node := self._child(path[-1], page))
            if node.tokens == page:
                for group, table in enumerate(tables):
                    self._merge(node, group, table, index)
                    if node.pages[group] != NO_PAGE:
                        self._note_window(node, group, start + self._size, len(tokens))
        self._touch(path[1:])
        for position, slot in snapshots:
            depth = (position - 1) // self._size
            node, tail = path[depth], tuple(tokens[depth * self._size : position])
            if tail not in node.snapshots:
                node.snapshots[tail] = self._states.keep(slot)
            self._snapshots[node, tail] = None
            self._snapshots.move_to_end((node, tail))

    def evict_pages(self) -> bool:
        """Frees some idle memory, the least useful first, and says whether there was any."""
        while self._outside_queue:
            node, group = self._outside_queue.popitem(last=False)[0]
            if not self._pools[group].in_use(node.pages[group]):
                self._forget_page(node, group)
                return True
        while self._queue:
            node = next(iter(self._queue))
            held = [(group, page) for group, page in enumerate(node.pages) if page != NO_PAGE]
            idle = [group for group, page in held if not self._pools[group].in_use(page)]
            if not node.children and len(idle) == len(held):
                self._remove(node)
                return True
            # A sequence that is still running has moved its window past this page.
            for group in idle:
                if self._layout.reaches[group].window:
                    self._forget_page(node, group)
                    return True
            del self._queue[node]
        # What is left is idle but lies above a page in use. The sequence that holds it loses nothing.
        if self._nodes and any(pool.idle for pool in self._pools):
            self._remove(next(node for node in self._nodes if not node.children))
            return True
        return False

    def evict_snapshot(self) -> bool:
        if not self._snapshots:
            return False
        node, tail = self._snapshots.popitem(last=False)[0]
        self._states.forget(node.snapshots.pop(tail))
        return True

    def _resumable_points(
        self, path: list[Node], tokens: Sequence[int], seen: int
    ) -> Iterator[tuple[int, tuple[Node, Tokens] | None]]:
        """Longest first, each with its snapshot if the model needs one."""
        for depth in reversed(range(self._layout.pages(seen))):
            start, end = depth * self._size, min(seen, (depth + 1) * self._size)
            if not self._layout.state_bytes:
                yield end, None
            for position in range(end, start, -1) if path[depth].snapshots else ():
                if (tail := tuple(tokens[start:position])) in path[depth].snapshots:
                    yield position, (path[depth], tail)

    def _has_window(self, nodes: Sequence[Node], length: int) -> bool:
        return all(
            node.pages[group] != NO_PAGE
            for group, reach in enumerate(self._layout.reaches)
            for node in nodes[reach.first_key(length) // self._size :]
        )

    def _child(self, parent: Node, page: Tokens) -> Node:
        """The child that starts with `page`. One that holds only the start of it grows, and needs new pages."""
        if page in parent.children:
            return parent.children[page]
        for child in parent.neighbours(page):
            if child.tokens[: len(page)] == page:
                return child
            if page[: len(child.tokens)] == child.tokens:
                self._remove(child)
        child = parent.children[page] = Node(parent, page, [NO_PAGE] * len(self._pools))
        insort(parent.order, page)
        self._nodes[child] = None
        return child

    def _merge(self, node: Node, group: int, table: list[int], index: int) -> None:
        pool, own, kept = self._pools[group], table[index], node.pages[group]
        if own in (NO_PAGE, kept):
            return
        if kept == NO_PAGE:
            node.pages[group], self._owners[group][own] = pool.keep(own), node
        elif len(node.tokens) == self._size:
            table[index] = pool.hold(kept)
            pool.release(own)

    def _note_window(self, node: Node, group: int, end: int, length: int) -> None:
        # A page of margin serves a prompt that differs only in its last tokens.
        if end + self._size <= self._layout.reaches[group].first_key(length):
            self._outside_window.add((node, group))
            self._outside_queue[node, group] = None
        else:
            self._leave_outside(node, group)

    def _leave_outside(self, node: Node, group: int) -> None:
        self._outside_window.discard((node, group))
        self._outside_queue.pop((node, group), None)

    def _turned_idle(self, group: int, page: int) -> None:
        node = self._owners[group][page]
        self._queue[node] = None
        if (node, group) in self._outside_window:
            self._outside_queue[node, group] = None

    def _touch(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            self._queue[node] = None
            self._queue.move_to_end(node)

    def _forget_page(self, node: Node, group: int) -> None:
        self._leave_outside(node, group)
        del self._owners[group][node.pages[group]]
        self._pools[group].forget(node.pages[group])
        node.pages[group] = NO_PAGE

    def _remove(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        del node.parent.children[node.tokens]
        del self._nodes[node]
        self._queue.pop(node, None)
        if node.parent.parent and not node.parent.children and node.parent not in self._queue:
            self._queue[node.parent] = None
            self._queue.move_to_end(node.parent, last=False)
        del node.parent.order[bisect_left(node.parent.order, node.tokens)]
        for group, page in enumerate(node.pages):
            if page != NO_PAGE:
                self._forget_page(node, group)
        for tail, slot in node.snapshots.items():
            del self._snapshots[node, tail]
            self._states.forget(slot)
