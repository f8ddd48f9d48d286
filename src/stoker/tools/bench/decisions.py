"""What several questions about one state cost, beside one question."""

import statistics
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice

from stoker.config import Config
from stoker.decisions.deliberation import Deliberation, decide
from stoker.decisions.questions import DecisionRequest, read_request
from stoker.engine.cache.prefix_tree import common_length
from stoker.llm.loading import load_model
from stoker.llm.model import Model

_STATE = "The parcel left the depot on Monday and the customer says that it never came to her door"
_QUESTION = "is it true that the parcel was lost on its way"


@dataclass(frozen=True)
class Cost:
    """`computed_tokens` is the engine's count, and `seconds` has each round's."""

    questions: int
    computed_tokens: int
    seconds: list[float]


@dataclass(frozen=True)
class Forking:
    """The lengths are those in the prompt: a question's has its options and the template's closing."""

    state_tokens: int
    question_tokens: int
    one: Cost
    many: Cost

    @property
    def ratios(self) -> list[float]:
        return [many / one for one, many in zip(self.one.seconds, self.many.seconds, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def measure_forking(config: Config, state_tokens: int, question_tokens: int, questions: int, rounds: int) -> Forking:
    """Whole requests, from JSON to answers, by turns and each on an empty cache. A first round warms up."""
    with closing(load_model(config, progress=True)) as model:
        state = _fewest_words(lambda words: _lengths(model, words, 1)[0], state_tokens)
        question = _fewest_words(lambda words: _lengths(model, state, words)[1], question_tokens)
        runs: dict[int, list[tuple[int, float]]] = {1: [], questions: []}
        for turn in range(1 + rounds):
            for count in sorted(runs, reverse=bool(turn % 2)):
                runs[count].append(_time(model, _request(state, question, count)))
        one, many = (Cost(count, own[-1][0], [seconds for _, seconds in own[1:]]) for count, own in runs.items())
        return Forking(*_lengths(model, state, question), one, many)


def _fewest_words(length: Callable[[int], int], tokens: int) -> int:
    return 1 + bisect_left(range(1, tokens + 1), tokens, key=length)


def _request(state_words: int, question_words: int, count: int) -> DecisionRequest:
    """Questions differ from their first word, so that they share nothing but the state."""
    state, rest = (
        " ".join(islice(cycle(text.split()), n)) for text, n in ((_STATE, state_words), (_QUESTION, question_words - 1))
    )
    names = (f"{chr(ord('A') + index % 26)}{index // 26 or ''}" for index in range(count))
    asked = {name: {"type": "noul", "instructions": f"{name} {rest}".strip()} for name in names}
    return read_request({"state": state, "questions": asked, "thinking": "never", "orders": 1})


def _lengths(model: Model, state_words: int, question_words: int) -> tuple[int, int]:
    requests = Deliberation(model, _request(state_words, question_words, 2)).job.requests
    shared = common_length(requests[0].prompt, requests[-1].prompt)
    return shared, len(requests[0].prompt) - shared


def _time(model: Model, request: DecisionRequest) -> tuple[int, float]:
    model.engine.flush_cache()
    before, began = model.engine.stats(), time.perf_counter()
    decide(model, request)
    seconds, after = time.perf_counter() - began, model.engine.stats()
    return after.prompt_tokens - after.cached_tokens - (before.prompt_tokens - before.cached_tokens), seconds
