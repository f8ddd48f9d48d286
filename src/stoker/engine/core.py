"""One step of the engine: schedule, run, and turn readings into events. There are no threads here."""

import logging
import time
from dataclasses import dataclass
from itertools import islice
from typing import cast

from stoker.backends.runner import Batch, Chunk, Reading, Readout, Runner
from stoker.engine.choice import Choice
from stoker.engine.request import Event, Failed, Generated, Logprob, Prefilled
from stoker.engine.scheduler import Scheduler
from stoker.engine.stats import Stats
from stoker.engine.task import Task
from stoker.errors import EngineError

log = logging.getLogger("stoker")


@dataclass(slots=True)
class _Part:
    """A choice's share of a step: `scored` prompt tokens, then a new token for each of `drawing`."""

    choice: Choice
    count: int
    scored: int
    drawing: list[Choice]


class Core:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler
        self.tasks: dict[str, Task] = {}
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._compute_seconds = 0.0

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
        )

    def flush_cache(self) -> None:
        self.scheduler.cache.flush()

    def add(self, task: Task) -> None:
        if task.id in self.tasks:
            task.sink(Failed(f"a request with the id {task.id!r} is already running"))
            return
        first = Choice(task, 0)
        first.logits_from = None if task.params.prompt_logprobs is None else 0
        first.marks |= {*task.marks, len(task.prompt) - 1}
        task.choices.append(first)
        self.tasks[task.id] = task
        self.scheduler.waiting.append(first)

    def abort(self, request_id: str, *, reusable: bool = True) -> None:
        if task := self.tasks.pop(request_id, None):
            while task.choices:
                self.scheduler.remove(task.choices.pop(), reusable=reusable)
            self.scheduler.cache.trim()

    def fail(self, task: Task, message: str) -> None:
        if self.tasks.get(task.id) is task:
            self._emit(task, Failed(message))
            self.abort(task.id, reusable=False)

    def step(self) -> None:
        batch, parts, row = Batch([], []), [], 0
        for sequence, count in self.scheduler.schedule():
            parts.append(self._add_to(batch, row, cast(Choice, sequence), count))
            row += count
        if not parts:
            return
        began = time.perf_counter()
        try:
            readings = iter(self.runner.step(batch))
        except EngineError:
            raise
        except Exception as error:
            log.exception("a step failed")
            for part in parts:
                self.fail(part.choice.task, f"the model failed to run: {error}")
            return
        now = time.perf_counter()
        self._compute_seconds += now - began
        for part in parts:
            self.scheduler.advance(part.choice, part.count)
            if part.choice.task.started_at is None:
                part.choice.task.started_at = began
        for part in parts:
            self._apply(part, list(islice(readings, part.scored + len(part.drawing))), now)
        self.scheduler.cache.trim()

    def _add_to(self, batch: Batch, row: int, choice: Choice, count: int) -> _Part:
        task, holding = choice.task, choice.holding
        assert holding
        start, end = holding.computed, holding.computed + count
        batch.chunks.append(
            Chunk(choice.tokens[start:end], start, holding.tables, holding.state, holding.snapshots, choice.adapter)
        )
        scored = range(0)
        if choice.logits_from is not None:
            scored = range(max(start, choice.logits_from), min(end, len(task.prompt) - 1))
            batch.readouts += (
                Readout(row + at - start, task.prompt[at + 1], task.params.prompt_logprobs) for at in scored
            )
        drawing = []
        if end == len(choice.tokens) and task.max_tokens:
            drawing = [choice, *(Choice(task, index) for index in range(1, 1 if task.prefilled else task.params.n))]
            batch.readouts += (each.readout(row + count - 1, self.runner.vocab_size) for each in drawing)
        return _Part(choice, count, len(scored), drawing)

    def _apply(self, part: _Part, readings: list[Reading], now: float) -> None:
        choice, task = part.choice, part.choice.task
        if self.tasks.get(task.id) is not task:
            return
        if any(reading.token < 0 for reading in readings):
            self.fail(task, _why_no_token(part.drawing))
            return
        if part.scored:
            task.prompt_logprobs += (Logprob(*reading) for reading in readings[: part.scored])
            choice.logits_from = len(task.prompt_logprobs)
        if choice.pending:
            return

        events: list[Event] = []
        if not task.prefilled:
            scores = None if task.params.prompt_logprobs is None else tuple(task.prompt_logprobs)
            cached, started = choice.cached_tokens or 0, task.started_at or now
            events.append(Prefilled(cached, scores, started - task.submitted_at, now - started))
            self._prompt_tokens += len(task.prompt)
            self._cached_tokens += cached
            task.prefilled_at = now
            task.prefilled, choice.logits_from = True, None
        steps = [each.accept(reading, now) for each, reading in zip(part.drawing, readings[part.scored :], strict=True)]
        self._generated_tokens += len(steps)
        steps = steps or [Generated(index, None, "", finish_reason="length") for index in range(task.params.n)]
        for sibling, step in zip(part.drawing[1:], steps[1:], strict=False):
            if not step.finish_reason:
                self.scheduler.fork(choice, sibling)
                task.choices.append(sibling)
        if steps[0].finish_reason:
            self.scheduler.remove(choice)
            task.choices.remove(choice)
        if not task.choices:
            del self.tasks[task.id]
        for event in (*events, *steps):
            self._emit(task, event)

    def _emit(self, task: Task, event: Event) -> None:
        try:
            task.sink(event)
        except Exception:
            log.exception("a request's receiver failed")
            self.abort(task.id, reusable=False)


def _why_no_token(choices: list[Choice]) -> str:
    for choice in choices:
        if choice.guide and choice.guide.matcher and (error := choice.guide.matcher.error):
            return f"the grammar could not be followed: {error}"
    return "no token could be chosen: the model's output is not finite, or every token is ruled out"
