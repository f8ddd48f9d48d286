"""Tables that stay on disk, of which the host reads a few rows for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.files import ChangedFileError
from stoker.checkpoint.weight import Floats, Weight
from stoker.errors import EngineError, ModelError
from stoker.graph.program import Op, Value

Longs = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TokenIds(Op):
    """Each token plus 1, so that the zeros of a new state stand for no token. An image's tokens read as `stand_in`."""

    stand_in: int

    precision = "fp32"

    @classmethod
    def of(cls, stand_in: int) -> Self:
        return cls((), (Value(1),), stand_in)


class NgramHash(NamedTuple):
    """The n-grams that end at a token, from 2-grams up, each have as many heads. A head has `sizes` rows."""

    multipliers: Longs
    sizes: Longs
    offsets: Longs
    end: int  # the token that stands for all before it, and for all before the start

    def rows(self, tokens: Longs) -> Longs:
        """`tokens` is [row, age], with -1 before the start."""
        ended = np.logical_or.accumulate((tokens[:, 1:] < 0) | (tokens[:, 1:] == self.end), axis=1)
        known = np.concatenate([tokens[:, :1], np.where(ended, self.end, tokens[:, 1:])], axis=1)
        hashes = np.bitwise_xor.accumulate(known * self.multipliers, axis=1)[:, 1:]
        return np.asarray(hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.offsets)


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    """Takes `TokenIds`, and gives each token's row of a table, or else the rows of its n-grams side by side.

    The table is `shards`, one after another. It takes no memory but the system's cache of files.
    """

    shards: tuple[Weight, ...]
    ngrams: NgramHash | None

    precision = "fp32"

    @classmethod
    def of(cls, ids: Value, shards: Sequence[Weight], ngrams: NgramHash | None = None) -> Self:
        return cls((ids,), (ids.like(shards[0].columns * (len(ngrams.sizes) if ngrams else 1)),), tuple(shards), ngrams)

    def read(self, ids: Floats) -> Floats:
        """The kernel of every back end."""
        tokens = ids.astype(np.int64) - 1
        rows, places = np.unique(self.ngrams.rows(tokens) if self.ngrams else tokens.clip(0), return_inverse=True)
        starts = np.cumsum([0, *(shard.rows for shard in self.shards)])
        if rows[0] < 0 or rows[-1] >= starts[-1]:
            raise ModelError(f"the table {self.shards[0].name} has {starts[-1]} rows, too few for this model's tokens")
        owners = np.searchsorted(starts, rows, side="right") - 1
        try:
            parts = [self.shards[i].read_rows(rows[owners == i] - starts[i]).floats() for i in np.unique(owners)]
        except ChangedFileError as error:  # no later step could succeed
            raise EngineError(str(error)) from None
        return np.concatenate(parts)[places.ravel()].reshape(len(ids), -1)
