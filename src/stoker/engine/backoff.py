"""Asks less of a device that runs out of memory or starts to page, and later asks more again."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.backends.runner import Batch, Runner
from stoker.engine.scheduler import Scheduler
from stoker.system.resources import seconds_without_a_core

_COLLAPSE, _STILL_SLOW = 4.0, 3.0  # times the usual cost
_STEPS, _SECONDS = 3, 2.0  # that it must last
_MEMORY = 50  # steps
log = logging.getLogger("stoker")
_PATIENCE, _LONGEST_PATIENCE = 10.0, 1800.0  # quiet seconds before the first change is undone
_UNDO_SECONDS, _UNDO_STEPS = 2.0, 8  # between that and the next
_PAGING_REMEDIES = 3
_SMALLEST_PAGING_CHUNK = 64


class StepSize(NamedTuple):
    """A step's cost grows no faster than the fastest-growing of these."""

    sequences: int
    tokens: int
    readouts: int
    keys: int
    attention: int

    @classmethod
    def of(cls, batch: Batch) -> "StepSize":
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
    work: StepSize
    seconds: float
    samples: int = 1


class PagingWatch:
    """Steps of a kind differ by at most half an octave in each part of their work."""

    def __init__(self) -> None:
        self._costs: dict[tuple[int, ...], _Cost] = {}
        self._ceilings: dict[tuple[int, ...], float] = {}
        self._streaks = {False: (0, 0.0), True: (0, 0.0)}

    def is_slow(self, work: StepSize, seconds: float, *, backed_off: bool) -> bool:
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

    def take_alarm(self, work: StepSize) -> bool:
        steps, seconds = self._streaks[work.decodes]
        if steps < _STEPS or seconds < _SECONDS:
            return False
        self._streaks = dict.fromkeys(self._streaks, (0, 0.0))
        return True

    def forget(self) -> None:
        self._costs.clear()
        self._ceilings.clear()

    def _ceiling(self, work: StepSize, *, shrunk: bool) -> float:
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


class _Change(NamedTuple):
    """The limits before it."""

    chunk: int
    max_sequences: int
    shed: bool
    for_paging: bool


class Backoff:
    """A runner may have `shed_memory() -> str | None`, which says what it gave back, and `restore_memory()`."""

    def __init__(self, runner: Runner, scheduler: Scheduler, clock: Callable[[], float], watch_paging: bool) -> None:
        self._runner, self._scheduler, self._clock = runner, scheduler, clock
        self._watch = PagingWatch() if watch_paging else None
        self._changes: list[_Change] = []
        self._patience, self._undo_at, self._good_steps = _PATIENCE, 0.0, 0
        self._undone_at: float | None = None
        self._waited = 0.0
        self._said: set[str] = set()

    def out_of_memory(self, batch: Batch) -> bool:
        """Makes the next step smaller than this one, or frees memory for it. False if neither can be done."""
        scheduler, sequences = self._scheduler, len(batch.chunks)
        prefill = sum(len(chunk.tokens) for chunk in batch.chunks if len(chunk.tokens) > 1)
        change = _Change(scheduler.chunk, scheduler.max_sequences, False, False)
        # An image's tokens that see one another make a chunk that no limit shortens.
        if prefill > sequences and (scheduler.causal or sequences > 1) and prefill // 2 < scheduler.chunk:
            scheduler.chunk = prefill // 2
            remedy = f"cut the prefill chunk to {scheduler.chunk} tokens"
        elif sequences > 1:
            scheduler.max_sequences = sequences // 2
            remedy = f"cut the running sequences to {scheduler.max_sequences}"
        elif shed := self._shed():
            change, remedy = change._replace(shed=True), shed
        else:  # the request is to blame, and those after it should not pay
            while self._changes and not self._changes[-1].for_paging:
                self._undo()
            return False
        self._note(change)
        self._say("A step ran out of memory, so the engine %s. It will go back gradually.", remedy)
        return True

    def before_step(self) -> None:
        if self._watch:
            self._waited = seconds_without_a_core()

    def after_step(self, batch: Batch, seconds: float) -> None:
        if self._watch:
            work, seconds = StepSize.of(batch), max(0.0, seconds - (seconds_without_a_core() - self._waited))
            remedies = sum(change.for_paging for change in self._changes)
            if self._watch.is_slow(work, seconds, backed_off=remedies > 0):
                self._undo_at = max(self._undo_at, self._clock() + _UNDO_SECONDS)
                if self._watch.take_alarm(work) and (remedies == _PAGING_REMEDIES or not self._relieve(work)):
                    self._accept_slowness(self._watch)
                return
        if self._changes:
            self._good_steps += 1
            if self._good_steps >= _UNDO_STEPS and (now := self._clock()) >= self._undo_at:
                self._undo()
                self._undone_at, self._undo_at, self._good_steps = now, now + _UNDO_SECONDS, 0
                if not self._changes:
                    self._say("The engine is back to full steps.", level=logging.INFO)

    def _relieve(self, work: StepSize) -> bool:
        scheduler, shed = self._scheduler, self._shed()
        change, remedies = (
            _Change(scheduler.chunk, scheduler.max_sequences, shed is not None, True),
            [shed] if shed else [],
        )
        largest = scheduler.chunk if work.decodes else min(scheduler.chunk, work.tokens)
        if (chunk := max(_SMALLEST_PAGING_CHUNK, largest // 2)) < scheduler.chunk:
            scheduler.chunk = chunk
            remedies.insert(0, f"cut the prefill chunk to {chunk} tokens")
        if remedies:
            self._note(change)
            self._say(
                "Steps have become several times slower, as when the driver pages GPU memory, so the engine %s. "
                "To avoid this, close other programs on the GPU or lower --gpu-memory-utilization.",
                " and ".join(remedies),
            )
        return bool(remedies)

    def _accept_slowness(self, watch: PagingWatch) -> None:
        while any(change.for_paging for change in self._changes):
            self._undo()
        watch.forget()
        self._say("Steps are slow, and using less GPU memory does not help. Something else may be using the machine.")

    def _note(self, change: _Change) -> None:
        now = self._clock()
        if self._undone_at is not None:
            relapse = now - self._undone_at < _LONGEST_PATIENCE
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE) if relapse else _PATIENCE
        self._changes.append(change)
        self._undone_at, self._undo_at, self._good_steps = None, now + self._patience, 0

    def _shed(self) -> str | None:
        shed: Callable[[], str | None] | None = getattr(self._runner, "shed_memory", None)
        return shed() if shed else None

    def _undo(self) -> None:
        change = self._changes.pop()
        self._scheduler.chunk, self._scheduler.max_sequences = change.chunk, change.max_sequences
        if change.shed and (restore := getattr(self._runner, "restore_memory", None)):
            try:
                restore()
            except MemoryError:
                self._say("The memory that was given back is in use elsewhere, so the engine goes on without it.")

    def _say(self, message: str, *values: str, level: int = logging.WARNING) -> None:
        log.log(logging.DEBUG if message in self._said else level, message, *values)
        self._said.add(message)
