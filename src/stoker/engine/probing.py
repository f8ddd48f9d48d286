"""A probe in the engine: the hidden states that it still needs, and what it has gathered."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Floats
from stoker.engine.request import Probe

Head = Callable[[Floats, tuple[int, ...], int], Floats]
"""From a final hidden state, token ids and an adapter, the logits of those tokens."""


class Probing:
    def __init__(self, probe: Probe, length: int) -> None:
        self._token_ids, self._mean = tuple(map(int, probe.token_ids)), probe.mean
        given = probe.positions
        self._positions: Sequence[int] = given if isinstance(given, range) else [*map(int, given)]
        self._asked = len(given)
        if self._token_ids and not (self._asked and given[-1] == length - 1):
            self._positions = [*self._positions, length - 1]
        self.logits: Floats | None = None
        self.hidden: Floats | None = None
        self._taken = 0
        self._rows: list[Floats] = []
        self._total: NDArray[np.float64] | None = None
        self._last: Floats | None = None

    @property
    def next_position(self) -> int | None:
        return self._positions[self._taken] if self._taken < len(self._positions) else None

    def positions_within(self, start: int, end: int) -> Sequence[int]:
        """Those that it still needs."""
        return self._positions[bisect_left(self._positions, start, self._taken) : bisect_left(self._positions, end)]

    def take(self, states: Floats) -> None:
        own, self._last = states[: self._asked - self._taken], states[-1]
        self._taken += len(states)
        if not self._mean:
            self._rows.append(own)
        else:  # numpy adds rows in order, so chunks leave no trace
            rows = own if self._total is None else np.concatenate([self._total, own])
            self._total = rows.sum(0, np.float64, keepdims=True)

    def finish(self, head: Head | None, adapter: int) -> None:
        if self._asked:
            total = self._total
            self.hidden = np.concatenate(self._rows) if total is None else (total / self._asked).astype(np.float32)
        if self._token_ids:
            assert head and self._last is not None
            self.logits = head(self._last, self._token_ids, adapter)
