"""The job that generates replies. With `best_of`, more are sampled than are asked for, and the best are kept."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from stoker.chat.request import ChatRequest
from stoker.engine.request import Event, Failed, Prefilled, SamplingParams
from stoker.errors import DeadEndError, EngineError, StokerError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.llm.results import Choice, Completion
from stoker.llm.reward import Judge, Scoring

log = logging.getLogger("stoker")


def generate(model: Model, *requests: ChatRequest) -> Job:
    """Checked and ready to run. Raises RequestError."""
    return BestOfJob(model, requests) if any(ranks(each.params) for each in requests) else Job(model.engine, requests)


def ranks(params: SamplingParams) -> bool:
    return params.best_of not in (None, params.n)


class BestOfJob(Job):
    """Its events are the winners', best first, as if no others had been sampled. They all come at the end."""

    def __init__(self, model: Model, requests: Sequence[ChatRequest]) -> None:
        super().__init__(model.engine, requests)
        self._reward = Judge(model.reward) if model.reward else None
        self._sources = {
            index: each.source or model.detokenize(each.prompt, skip_special_tokens=True)
            for index, each in enumerate(requests)
            if ranks(each.params)
        }
        if self._reward:
            for source in self._sources.values():
                self._reward.check(source)
        widened = [replace(each, params=self._widened(each.params)) for each in requests]
        self._samples = Job(model.engine, widened, validate=False)
        self._ranked: dict[int, list[Choice]] = {}
        self._left, self._news = False, threading.Event()

    @contextmanager
    def running(self, wake: Callable[[], object], *, each_event: bool) -> Iterator[None]:
        # Scoring tokenises and waits, which the engine's thread must not.
        judge = threading.Thread(target=self._judge, args=(wake,), name="stoker-best-of", daemon=True)
        try:
            with self._samples.running(judge.start, each_event=False):
                yield
        finally:
            self._left = True
            self._news.set()

    def completions(self) -> list[Completion]:
        completions = super().completions()
        for index, ranked in self._ranked.items():
            kept = completions[index].choices
            scored = [
                replace(own, score=each.score, score_truncated=each.score_truncated)
                for own, each in zip(kept, ranked, strict=False)
            ]
            completions[index] = replace(completions[index], choices=scored, discarded=ranked[len(kept) :])
        return completions

    def _widened(self, params: SamplingParams) -> SamplingParams:
        if not (params.best_of and ranks(params)):
            return params
        logprobs = 0 if params.logprobs is None and not self._reward else params.logprobs
        return replace(params, n=params.best_of, best_of=None, logprobs=logprobs)

    def _judge(self, wake: Callable[[], object]) -> None:
        events: list[tuple[int, Event]]
        try:
            events = list(self._winners_events(self._rank()))
        except Exception as error:
            if not isinstance(error, StokerError):
                log.exception("the replies could not be ranked")
            events = [(0, Failed(str(error), isinstance(error, DeadEndError)))]
        for index, event in events:
            self._record(index, wake, False, event)

    def _rank(self) -> dict[int, list[int]]:
        """For each request, its samples' numbers from the best."""
        completions, orders = self._samples.completions(), {}
        for index, source in self._sources.items():
            choices = completions[index].choices
            if self._reward:
                choices = self._finish(self._reward.scoring(source, choices))
            else:
                choices = [
                    replace(each, score=fmean([p.logprob for p in each.logprobs or ()] or [0])) for each in choices
                ]
            keys = [(self._breaks_schema(index, each), -(each.score or 0)) for each in choices]
            orders[index] = sorted(range(len(choices)), key=keys.__getitem__)
            self._ranked[index] = ranked = [choices[sample] for sample in orders[index]]
            self.discarded_tokens += sum(len(each.token_ids) for each in ranked[self.requests[index].params.n :])
        return orders

    def _breaks_schema(self, index: int, choice: Choice) -> bool:
        if not (check := self._checks[index]):
            return False
        return bool(
            check.of_calls(choice.tool_calls) or (choice.finish_reason == "stop" and check.of_answer(choice.text))
        )

    def _finish(self, scoring: Scoring) -> list[Choice]:
        with scoring.running(self._news.set, each_event=False):
            while not scoring.ended:
                if self._left:
                    raise EngineError("the request was given up")
                self._news.wait()
                self._news.clear()
        return scoring.scored()

    def _winners_events(self, orders: dict[int, list[int]]) -> Iterator[tuple[int, Event]]:
        for index, event in self._samples.events:
            params = self.requests[index].params
            if isinstance(event, Prefilled) or index not in orders:
                yield index, event
            elif (place := orders[index].index(event.choice_index)) < params.n:
                yield (
                    index,
                    replace(event, choice_index=place, logprob=None if params.logprobs is None else event.logprob),
                )
