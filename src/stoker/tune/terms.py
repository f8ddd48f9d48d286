"""What a line of data adds to the loss, in tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.decision_settings import QuestionType
from stoker.engine.cache.prefix_tree import common_length

Tokens = tuple[int, ...]
Indexes = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    """One forward pass. `places[sequence][i]` is where that sequence's token i lies in the flattened `tokens`.

    A tree is one row in depth-first order, in which token j is seen by those from j up to `ends[j]`.
    Without `ends`, each row is causal, and padded at its end.
    """

    tokens: Indexes
    positions: Indexes
    ends: Indexes | None
    places: dict[Tokens, Indexes]


def pack(sequences: Iterable[Tokens], budget: int, longest_in_tree: float) -> list[Pack]:
    """Only a pack of one sequence is over `budget`. Sequences over `longest_in_tree` get rows of their own."""
    distinct = set(sequences)
    short = sorted(each for each in distinct if len(each) <= longest_in_tree)
    long = sorted(distinct.difference(short), key=lambda each: (-len(each), each))
    return [*map(_tree, _tree_groups(short, budget)), *map(_rows, _row_groups(long, budget))]


def _tree_groups(ordered: Sequence[Tokens], budget: int) -> Iterator[list[Tokens]]:
    """In sorted order, a sequence shares most with the one before it."""
    group: list[Tokens] = []
    size = 0
    for sequence in ordered:
        size += len(sequence) - (common_length(group[-1], sequence) if group else 0)
        if group and size > budget:
            yield group
            group, size = [], len(sequence)
        group.append(sequence)
    if group:
        yield group


def _row_groups(longest_first: Sequence[Tokens], budget: int) -> Iterator[Sequence[Tokens]]:
    start = 0
    while start < len(longest_first):
        count = max(1, budget // len(longest_first[start]))
        yield longest_first[start : start + count]
        start += count


def _tree(group: Sequence[Tokens]) -> Pack:
    tokens: list[int] = []
    places: dict[Tokens, Indexes] = {}
    previous: Tokens = ()
    path = np.empty(0, np.int64)
    for sequence in group:
        shared, start = common_length(previous, sequence), len(tokens)
        tokens += sequence[shared:]
        previous, path = sequence, np.concatenate([path[:shared], np.arange(start, len(tokens))])
        places[sequence] = path
    positions, ends = np.zeros((2, len(tokens)), np.int64)
    for path in places.values():
        positions[path], ends[path] = np.arange(len(path)), path[-1] + 1
    branches = ends.min() < len(tokens)
    return Pack(np.array([tokens]), positions[None], ends if branches else None, places)


def _rows(group: Sequence[Tokens]) -> Pack:
    width = len(group[0])
    tokens = np.array([each + (0,) * (width - len(each)) for each in group])
    places = {each: row * width + np.arange(len(each)) for row, each in enumerate(group)}
    return Pack(tokens, np.tile(np.arange(width), (len(group), 1)), None, places)


@dataclass(frozen=True)
class OptionLoss:
    """Cross-entropy over a question's options: the logits of `label_ids`, or without them the pointer head's."""

    name: Literal["readout", "after_chain"]
    tokens: Tokens
    positions: Sequence[int]
    label_ids: Sequence[int] | None
    weight: float
    question: str
    type: QuestionType
    label: int
    target: Sequence[float]


@dataclass(frozen=True)
class Text:
    """Cross-entropy over the vocabulary, for the token after each of `positions`. Each has this weight."""

    name: Literal["chain", "reply"]
    tokens: Tokens
    positions: Sequence[int]
    weight: float


Term = OptionLoss | Text


@dataclass(frozen=True)
class Encoded:
    """A step's loss is the weighted sum of its lines' terms, over the sum of their `mass`."""

    line: int
    terms: Sequence[Term]
    mass: float

    @property
    def sequences(self) -> set[Tokens]:
        return {term.tokens for term in self.terms}
