"""Steps that overlap: the host does its work for one while the device runs the next.

A step's body starts before the tokens of the step before it have reached the host; the device passes them on by
itself. Its sampling starts only after they have, so penalties, grammars and stops see exactly what they would have
without overlap. The only cost of a reply that ends is one token computed in vain.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

from stoker.backends.runner import AsyncRunner, Batch, Wait
from stoker.engine.core import Core, Fault, attempt
from stoker.engine.step import Step
from stoker.engine.task import ChoiceState


class _Flight(NamedTuple):
    """A step whose readings are on their way. `awaited` has the readout of each choice that may go on without its."""

    step: Step
    wait: Wait
    awaited: dict[ChoiceState, int]
    began: float


class OverlappedCore(Core):
    """It does not speculate, since guesses follow from tokens that the host has seen."""

    runner: AsyncRunner
    _flight: _Flight | None = None
    _landed_at = 0.0

    @property
    def busy(self) -> bool:
        return super().busy or self._flight is not None

    def step(self) -> None:
        began, step = self._clock(), self._schedule()
        read = attempt(lambda: self.runner.start(step.batch.chunks, step.wanted)) if step.parts else None
        # Either comes before any reply ends, as one that does offers its state to the prefix cache.
        if isinstance(read, Fault):
            self._abandon(step)
        else:
            self._advance(step)
        self._land()
        self._fail_stranded()
        step.parts = [part for part in step.parts if part.choice in part.choice.task.choices]
        if read and step.parts:
            if isinstance(read, Fault):
                self._recover(step, read)
            else:
                self._read(step, read, began)
        self.scheduler.cache.trim()

    def _schedule(self) -> Step:
        scheduler, awaited, now = self.scheduler, self._flight.awaited if self._flight else {}, self._clock()
        step = Step(scheduler.cache, self.runner.vocab_size, scheduler.causal)
        for choice, count in cast(list[tuple[ChoiceState, int]], scheduler.schedule()):
            step.add(choice, count)
            if choice.awaited:
                step.batch.chunks[-1].drawn = awaited[choice]
            elif choice.task.started_at is None:
                choice.task.started_at = now
        return step

    def _read(self, step: Step, read: Callable[[Batch], Wait], began: float) -> None:
        awaited, readouts = {}, step.batch.readouts
        for part in step.parts:
            step.ask(part)
            # One that others will fork from must stay where it is.
            if len(part.drawing) == 1 and part.choice.generated + 1 < part.choice.task.max_tokens:
                awaited[part.choice] = len(readouts) - 1
        self._backoff.before_step()
        wait = attempt(lambda: read(step.batch))
        if isinstance(wait, Fault):  # the cache has their tokens, but the logits are lost
            for part in reversed(step.parts):
                self.scheduler.preempt(part.choice, reusable=False)
            self._recover(step, wait)
            return
        for choice in awaited:
            choice.awaited = True
        self._flight = _Flight(step, wait, awaited, began)

    def _land(self) -> None:
        if self._flight is None:
            return
        (step, wait, awaited, began), self._flight = self._flight, None
        readings, now = attempt(wait), self._clock()
        seconds, self._landed_at = now - max(began, self._landed_at), now
        self._compute_seconds += seconds
        for choice in awaited:
            choice.awaited = False
        if isinstance(readings, Fault):  # any sequence may since have been built on what it left in the cache
            for task in list(self.tasks.values()):
                if task.started_at is not None:
                    self.fail(task, f"the model failed to run: {readings.cause}")
            self.flush_cache()
        else:
            self._deliver(step, readings, now)
            self._backoff.after_step(step.batch, seconds)
