"""What the engine asks of a back end: run a ragged batch, and keep the cache's bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stoker.checkpoint.weight import Floats
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Program
from stoker.system.memory import Bytes

NO_PAGE = -1


# A step makes one for each sequence, and these take a third of a dataclass's time.
class Chunk(Struct, gc=False):
    """One sequence's tokens in a batch, from `position` on. `tables` has its pages for each group.

    `snapshots` are `(position, slot)`, in order: the recurrent state before that position is copied to that slot.
    A negative token takes the next row of `embeddings`. `rope_positions` is `[3, tokens]`.
    For an `AsyncRunner`, `drawn` may name a readout of the batch before, whose token replaces this chunk's only one.
    """

    tokens: Sequence[int]
    position: int
    tables: Sequence[Sequence[int]]
    state: int = -1
    snapshots: Sequence[tuple[int, int]] = ()
    adapter: int = -1
    causal: bool = True
    embeddings: Floats | None = None
    rope_positions: NDArray[np.int32] | None = None
    drawn: int = -1


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


@dataclass(eq=False, slots=True)
class History:
    """The tokens that one reply's penalties count. `reply` only grows, so a device may keep counts from step to step.

    `prompt` has distinct tokens, and counts only for the repetition penalty. Those past the vocabulary are ignored.
    With a `window`, only that many of the latest count, and `reply` starts with the end of the prompt.
    """

    prompt: NDArray[np.int32]
    reply: list[int]
    window: int = 0

    def first_counted(self, length: int) -> int:
        """Of a reply of that length."""
        return max(0, length - self.window) if self.window else 0


class Penalties(NamedTuple):
    """`repetition` applies first. `guesses` count as the end of the reply."""

    presence: float
    frequency: float
    repetition: float
    history: History
    guesses: Sequence[int] = ()


class Readout(Struct, gc=False):
    """What to make of one row's logits: sample a token, or score the given one. `top` asks for logprobs.

    Before sampling, `bias` is added and then `penalties` apply.
    `allowed` is a bitmask, 32 tokens to a word and lowest first. Only a token whose bit is set can be sampled.
    """

    row: int
    choice: Sampling | int
    top: int | None = None
    bias: Mapping[int, float] | None = None
    penalties: Penalties | None = None
    allowed: NDArray[np.int32] | None = None


class Reading(NamedTuple):
    """`token` is -1 if the logits allowed none."""

    token: int
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Batch:
    """The runner sets `states` to the final hidden states of the `probed` rows, if there are any."""

    chunks: list[Chunk]
    readouts: list[Readout]
    probed: Sequence[int] = ()
    states: Floats | None = None

    @property
    def rows(self) -> list[int]:
        """All whose results are wanted. The readouts' come first."""
        return [*(readout.row for readout in self.readouts), *self.probed]


class CacheMemory(Protocol):
    def copy_slot(self, pool: int, source: int, target: int) -> None: ...

    def discard_slot(self, pool: int, slot: int) -> None:
        """Its contents are no longer needed, so its memory may go back to the system."""


class SlotBytes(Protocol):
    """What the cache on disk asks of a runner that holds all of each slot."""

    def read_slot(self, pool: int, slot: int) -> Bytes:
        """A copy."""

    def write_slot(self, pool: int, slot: int, data: Bytes) -> None: ...


class Runner(CacheMemory, Protocol):
    layout: CacheLayout
    vocab_size: int

    def step(self, batch: Batch) -> list[Reading]:
        """One reading for each readout."""


class Lender(NamedTuple):
    """The pools of a runner on the same back end and device, and its program, unless the borrower's cache is alike."""

    program: Program | None
    pools: Sequence[Any]

    def before(self, borrower: Program) -> Program:
        """A program with the lender's cache, in which the borrower's operations have their places too."""
        return replace(self.program, body=self.program.body + borrower.body) if self.program else borrower


class DraftingRunner(Runner, Protocol):
    """A runner with the model's own drafter, which reads its hidden states and has the first `draft_vocab_size` ids."""

    draft_vocab_size: int

    def first_state(self, chunk: Chunk) -> Floats | None:
        """The model's hidden state at the token before the chunk's, if that is still known."""

    def guess(self, batch: Batch, states: Floats, depth: int) -> list[Reading]:
        """As `step`, for the drafter. Each chunk is a token, with its row of `states`, after `depth` other guesses."""


class BlockDraftingRunner(Runner, Protocol):
    """A runner with a drafter that guesses `block - 1` tokens in one pass, for up to `most_blocks` sequences."""

    draft_vocab_size: int
    block: int
    most_blocks: int

    def guess_blocks(self, batch: Batch) -> list[Reading]:
        """Each chunk is a token, and has `block` rows, of which row i is for the token i places after it."""


Wait = Callable[[], list[Reading]]
"""Waits for a batch's readings, and sets its states."""


@runtime_checkable
class AsyncRunner(Runner, Protocol):
    """Takes a step in three parts, of which only the last waits. Slots are copied in turn with what it has started."""

    @property
    def overlaps(self) -> bool:
        """Whether it may be used in this way."""

    def start(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Callable[[Batch], Wait]:
        """Starts the body. What it returns starts the head on some of `rows`, and is good until the next start."""
