"""Choosing, by measurement, how a decoding step streams its weights from memory. No result depends on the choice."""

from statistics import median
from typing import NamedTuple


class Streams(NamedTuple):
    panels: int  # distant ones, which a thread reads side by side
    ahead: int  # bytes to prefetch on each; 0 leaves it to the processor


# Zen 3 draws the most from four streams, and Zen 4's plain reads from one.
CANDIDATES = (Streams(4, 1024), Streams(2, 2048), Streams(1, 4096), Streams(4, 0), Streams(1, 0), Streams(4, 2048))
_ROUNDS = 5
_WORTH_CHANGING = 0.96  # of the time; less is noise


class StreamTrial:
    """A model's first steps of one token take the candidates in turn, so the trial costs no work of its own."""

    def __init__(self) -> None:
        self.best = CANDIDATES[0]
        self._seconds: list[float] = []

    @property
    def candidate(self) -> Streams | None:
        """The one to time next, or None once the best is known."""
        tried = len(self._seconds)
        return CANDIDATES[tried % len(CANDIDATES)] if tried < _ROUNDS * len(CANDIDATES) else None

    def record(self, seconds: float) -> None:
        self._seconds.append(seconds)
        if self.candidate is None:
            times = {each: self._seconds[index :: len(CANDIDATES)] for index, each in enumerate(CANDIDATES)}
            # Within a round, since the context and the machine's load drift.
            shares = {
                each: median(own / usual for own, usual in zip(times[each], times[self.best], strict=True))
                for each in CANDIDATES
            }
            fastest = min(shares, key=shares.__getitem__)
            if shares[fastest] < _WORTH_CHANGING:
                self.best = fastest
