"""One step of the engine: schedule, run, and turn readings into events. There are no threads here."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from stoker.backends.runner import Reading, Runner
from stoker.checkpoint.weight import Floats
from stoker.engine.backoff import Backoff
from stoker.engine.interface import Stats
from stoker.engine.probing import Head
from stoker.engine.request import Delta, Event, Failed, Logprob, Prefilled
from stoker.engine.scheduler import Scheduler
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.step import Part, Step
from stoker.engine.task import ChoiceState, Task
from stoker.errors import EngineError, ModelError

log = logging.getLogger("stoker")

T = TypeVar("T")


class Fault(NamedTuple):
    """What a runner's error said. Its traceback would keep the step's tensors alive."""

    cause: str
    out_of_memory: bool


def attempt(work: Callable[[], T]) -> T | Fault:
    try:
        return work()
    except MemoryError as error:
        return Fault(str(error), True)
    except EngineError:
        raise
    except Exception as error:
        log.exception("a step failed")
        return Fault(str(error), False)


class Core:
    """An EngineError from the runner passes through: the device can no longer be trusted."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        *,
        watch_paging: bool = False,
        clock: Callable[[], float] = time.perf_counter,
        head: Head | None = None,
    ) -> None:
        self.runner, self.scheduler, self.speculator, self._clock = runner, scheduler, speculator, clock
        self._head = head
        self.tasks: dict[str, Task] = {}
        self._gathering: dict[str, list[Task]] = {}  # groups that are not yet whole
        self._backoff = Backoff(runner, scheduler, clock, watch_paging)
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._drafted = self._accepted = 0
        self._compute_seconds = 0.0
        if speculator:
            scheduler.on_leave = lambda sequence: speculator.forget(cast(ChoiceState, sequence))

    @property
    def busy(self) -> bool:
        return bool(self.scheduler)

    def stats(self) -> Stats:
        """Only reads counters, so any thread may call it."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=scheduler.preemptions,
            cache_used_bytes=cache.used_bytes,
            cache_idle_bytes=cache.idle_bytes,
            cache_total_bytes=cache.budget.total,
            compute_seconds=self._compute_seconds,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def flush_cache(self) -> None:
        if disk := self.scheduler.cache.disk:
            disk.forget_unsaved()
        self.scheduler.cache.flush()
        if self.speculator:
            self.speculator.flush_cache()

    def close(self, *, sound: bool) -> None:
        """Unless it has failed, the disk gets what it still lacks."""
        if disk := self.scheduler.cache.disk:
            for sequence in self.scheduler.running if sound else ():
                self.scheduler.save(sequence)
            disk.close(saving=sound)

    def add(self, task: Task) -> None:
        if task.id in self.tasks:
            task.sink(Failed(f"a request with the id {task.id!r} is already running"))
            return
        self.tasks[task.id] = task
        if not task.group:
            self.scheduler.add(_first_choice(task), task.prompt_index)
            return
        members = self._gathering.setdefault(task.group.id, [])
        members.append(task)
        if len(members) >= task.group.size:
            self.scheduler.add_group([*map(_first_choice, self._alive(self._gathering.pop(task.group.id)))])

    def abort(self, request_id: str, *, reusable: bool = True) -> None:
        if task := self.tasks.pop(request_id, None):
            while task.choices:
                self.scheduler.remove(task.choices.pop(), reusable=reusable)
            if task.group and not self._alive(self._gathering.get(task.group.id, [])):
                self._gathering.pop(task.group.id, None)
            self.scheduler.cache.trim()

    def fail(self, task: Task, message: str, *, dead_end: bool = False) -> None:
        if self.tasks.get(task.id) is task:
            self._emit(task, Failed(message, dead_end))
            self.abort(task.id, reusable=False)

    def step(self) -> None:
        scheduler = self.scheduler
        scheduled = cast(list[tuple[ChoiceState, int]], scheduler.schedule())
        self._fail_stranded()
        if not scheduled:
            return
        started, speculator, drafts = self._clock(), self.speculator, {}
        decoding = [choice for choice, _ in scheduled if choice.decoding] if speculator else []
        timed = len(decoding) == len(scheduled)
        if speculator and decoding:
            room = min(scheduler.chunk // 2, scheduler.max_tokens - sum(count for _, count in scheduled))
            drafts = speculator.draft(decoding, room, timed)
        step = Step(scheduler.cache, self.runner.vocab_size, scheduler.causal)
        for choice, count in scheduled:
            step.ask(step.add(choice, count))
            if draft := drafts.get(choice):
                step.guess(draft)
            if choice.task.started_at is None:
                choice.task.started_at = started

        self._backoff.before_step()
        began, readings = self._clock(), attempt(lambda: self.runner.step(step.batch))
        now = self._clock()
        self._compute_seconds += now - started
        if isinstance(readings, Fault):
            self._abandon(step)
            self._recover(step, readings)
        else:
            if speculator and timed:
                speculator.record(decoding, step.guesses, now - began)
            self._advance(step)
            self._deliver(step, readings, now)
            self._backoff.after_step(step.batch, now - began)
        scheduler.cache.trim()

    def _alive(self, tasks: list[Task]) -> list[Task]:
        return [task for task in tasks if self.tasks.get(task.id) is task]

    def _fail_stranded(self) -> None:
        while self.scheduler.stranded:
            choice = cast(ChoiceState, self.scheduler.stranded.pop())
            if choice in choice.task.choices:
                self.fail(choice.task, "the cache is too small to hold this sequence")

    def _advance(self, step: Step) -> None:
        for part in step.parts:
            self.scheduler.advance(part.choice, part.count, len(part.guesses))

    def _deliver(self, step: Step, readings: list[Reading], now: float) -> None:
        end = 0
        for part in step.parts:
            choice, task = part.choice, part.choice.task
            start, end = end, end + len(part.scored) + len(part.drawing) + len(part.guesses)
            if part.probed:
                self._gather(choice, cast(Floats, step.batch.states)[part.probed])
            if self.tasks.get(task.id) is not task:
                continue
            if task.prefilled and end == start + 1 and readings[start].token >= 0:  # nearly always
                event = choice.accept(readings[start], now)
                self._generated_tokens += 1
                if event.finish_reason:
                    self._finish(choice)
                self._emit(task, event)
            else:
                self._apply(part, readings[start:end], now)

    def _finish(self, choice: ChoiceState) -> None:
        self.scheduler.remove(choice)
        choice.task.choices.remove(choice)
        if not choice.task.choices:
            del self.tasks[choice.task.id]

    def _abandon(self, step: Step) -> None:
        for part in reversed(step.parts):
            self.scheduler.abandon_step(part.choice)

    def _recover(self, step: Step, fault: Fault) -> None:
        """After a step has been abandoned. One that ran out of memory is tried again, smaller."""
        if not fault.out_of_memory:
            for part in step.parts:
                self.fail(part.choice.task, f"the model failed to run: {fault.cause}")
        elif not self._backoff.out_of_memory(step.batch):
            detail = fault.cause.partition("\n")[0]
            self.fail(step.parts[0].choice.task, f"there is not enough memory to compute one token. {detail}".strip())

    def _gather(self, choice: ChoiceState, states: Floats) -> None:
        task, probing = choice.task, choice.task.probing
        assert probing
        if not np.isfinite(states).all():
            self.fail(task, "the model's output is not finite")
            return
        probing.take(states)
        choice.logits_from = probing.next_position
        if choice.logits_from is None:
            try:
                probing.finish(self._head, task.adapter)
            except ModelError as error:
                self.fail(task, str(error))

    def _apply(self, part: Part, readings: list[Reading], now: float) -> None:
        choice, task = part.choice, part.choice.task
        if part.guesses:  # only the readings up to the first wrong guess count
            right = next((i for i, guess in enumerate(part.guesses) if guess != readings[i].token), len(part.guesses))
            del readings[right + 1 :]
        if any(reading.token < 0 for reading in readings):
            if error := _grammar_error(part.drawing):
                self.fail(task, f"the grammar could not be followed: {error}", dead_end=True)
            else:
                cause = "the model's output is not finite, or every token is ruled out"
                self.fail(task, f"no token could be chosen: {cause}")
            return
        if part.scored:
            task.prompt_logprobs += (Logprob(*reading) for reading in readings[: len(part.scored)])
            choice.logits_from = len(task.prompt_logprobs)
        if not part.last:
            return
        events: list[Event] = [] if task.prefilled else [self._prefilled(choice, now)]
        if part.guesses:
            steps = self._accept_run(part, readings, now)
            own = steps[-1]
        else:
            steps = self._accept_each(part, readings[len(part.scored) :], now)
            own = steps[0]
        if own.finish_reason:
            self._finish(choice)
        for event in (*events, *steps):
            self._emit(task, event)

    def _prefilled(self, choice: ChoiceState, now: float) -> Prefilled:
        task, cached = choice.task, choice.cached_tokens or 0
        assert task.started_at is not None
        task.prefilled, task.prefilled_at, choice.logits_from = True, now, None
        self._prompt_tokens += len(task.prompt)
        self._cached_tokens += cached
        scores = None if task.params.prompt_logprobs is None else tuple(task.prompt_logprobs)
        logits, hidden = (task.probing.logits, task.probing.hidden) if task.probing else (None, None)
        return Prefilled(cached, scores, task.started_at - task.submitted_at, now - task.started_at, logits, hidden)

    def _accept_each(self, part: Part, readings: list[Reading], now: float) -> list[Delta]:
        """One token for the choice, and the first of each that forks from it."""
        task = part.choice.task
        steps = [each.accept(reading, now) for each, reading in zip(part.drawing, readings, strict=True)]
        self._generated_tokens += len(steps)
        for sibling, step in zip(part.drawing[1:], steps[1:], strict=True):
            if not step.finish_reason:
                self.scheduler.fork(part.choice, sibling)
                task.choices.append(sibling)
        return steps or [
            Delta(index, None, "", finish_reason="length", prompt_index=task.prompt_index)
            for index in range(task.params.n)
        ]

    def _accept_run(self, part: Part, readings: list[Reading], now: float) -> list[Delta]:
        steps: list[Delta] = []
        for reading in readings:
            steps.append(part.choice.accept(reading, now))
            if steps[-1].finish_reason:
                break
        self.scheduler.settle(part.choice)
        self._generated_tokens += len(steps)
        self._drafted += len(part.guesses)
        self._accepted += len(steps) - 1
        return steps

    def _emit(self, task: Task, event: Event) -> None:
        try:
            task.sink(event)
        except Exception:
            log.exception("a request's receiver failed")
            self.abort(task.id, reusable=False)


def _first_choice(task: Task) -> ChoiceState:
    first = ChoiceState(task, 0)
    first.logits_from = None if task.params.prompt_logprobs is None else 0
    if task.probing:
        first.logits_from = task.probing.next_position
    # A snapshot for each of many questions would push out the one that they share.
    first.resumable = not (task.group and task.probing)
    first.lasting = not task.probing
    first.marks |= {*task.marks, len(task.prompt) - 1} if first.resumable else task.marks
    task.choices.append(first)
    return first


def _grammar_error(choices: Sequence[ChoiceState]) -> str | None:
    for choice in choices:
        if choice.guide and choice.guide.matcher and (error := choice.guide.matcher.error):
            return error
    return None
