"""What a line of data adds to the loss, in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.checkpoint.decision_settings import QuestionType
from stoker.tune.packing import Tokens


@dataclass(frozen=True)
class Readout:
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


Term = Readout | Text


@dataclass(frozen=True)
class Encoded:
    """A step's loss is the weighted sum of its lines' terms, over the sum of their `mass`."""

    line: int
    terms: Sequence[Term]
    mass: float

    @property
    def sequences(self) -> set[Tokens]:
        return {term.tokens for term in self.terms}
