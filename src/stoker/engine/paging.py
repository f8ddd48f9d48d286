"""Notices a device that has become far slower than it was, as a GPU does when the driver pages its memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stoker.backends.runner import Batch

_COLLAPSE, _STILL_SLOW = 4.0, 3.0  # times the usual cost
_STEPS, _SECONDS = 3, 2.0  # that it must last
_MEMORY = 50  # steps


class Work(NamedTuple):
    """A step's cost grows no faster than the fastest-growing of these."""

    sequences: int
    tokens: int
    readouts: int
    keys: int
    attention: int

    @classmethod
    def of(cls, batch: Batch) -> "Work":
        tokens = keys = attention = 0
        for chunk in batch.chunks:
            count = len(chunk.tokens)
            tokens += count
            keys += chunk.position + count
            attention += count * (chunk.position + count)
        return cls(len(batch.chunks), tokens, len(batch.readouts) + len(batch.probed) + 1, keys, attention)

    @property
    def decodes(self) -> bool:
        """Such steps replay a graph, so they say nothing of the others."""
        return self.tokens == self.sequences


@dataclass(slots=True)
class _Cost:
    work: Work
    seconds: float
    samples: int = 1


class PagingWatch:
    """Steps of a kind differ by at most half an octave in each part of their work."""

    def __init__(self) -> None:
        self._costs: dict[tuple[int, ...], _Cost] = {}
        self._ceilings: dict[tuple[int, ...], float] = {}
        self._streaks = {False: (0, 0.0), True: (0, 0.0)}

    def is_slow(self, work: Work, seconds: float, *, backed_off: bool) -> bool:
        """While `backed_off`, nothing is learned: the device may still be paging a little."""
        kind = (work.decodes, *(int(2 * math.log2(part)) for part in work))
        cost = self._costs.get(kind)
        if cost:
            usual = cost.seconds
        elif backed_off:
            usual = self._ceilings[kind] = self._ceilings.get(kind) or self._ceiling(work, shrunk=True)
        else:
            usual = self._ceiling(work, shrunk=False)
        slow = seconds > usual * (_STILL_SLOW if backed_off else _COLLAPSE)
        steps, total = self._streaks[work.decodes]
        self._streaks[work.decodes] = (steps + 1, total + seconds) if slow else (0, 0.0)
        if not slow and not backed_off:
            self._ceilings.clear()
            if cost:
                cost.samples = min(_MEMORY, cost.samples + 1)
                cost.seconds += (seconds - cost.seconds) / cost.samples
            else:
                self._costs[kind] = _Cost(work, seconds)
        return slow

    def take_alarm(self, work: Work) -> bool:
        steps, seconds = self._streaks[work.decodes]
        if steps < _STEPS or seconds < _SECONDS:
            return False
        self._streaks = dict.fromkeys(self._streaks, (0, 0.0))
        return True

    def forget(self) -> None:
        self._costs.clear()
        self._ceilings.clear()

    def _ceiling(self, work: Work, *, shrunk: bool) -> float:
        """The most that a new kind of step should cost, judging by the known ones.

        Half a chunk costs between half as much and, if experts are copied for it, as much; `shrunk` takes the middle.
        """
        ceiling = math.inf
        for cost in self._costs.values():
            if cost.work.decodes == work.decodes:
                growth = max(1.0, *(new / old for new, old in zip(work, cost.work, strict=True)))
                saving = math.sqrt(min(1.0, work.tokens / cost.work.tokens)) if shrunk and not work.decodes else 1.0
                ceiling = min(ceiling, cost.seconds * growth * saving)
        return ceiling


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run but kept waiting. Only Linux says."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
