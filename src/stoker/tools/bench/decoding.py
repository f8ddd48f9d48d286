"""Two ways of decoding, timed by turns so that a drift in the machine's speed falls on both."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue

from stoker.config import Config
from stoker.engine.request import Event, Failed, Generated, Request, SamplingParams
from stoker.errors import EngineError, ModelError
from stoker.llm.loading import LoadedModel

_CONTEXT = 2048


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    seconds: float

    @property
    def speed(self) -> float:
        """The first token belongs to the prefill."""
        return (len(self.tokens) - 1) / self.seconds


@dataclass(frozen=True)
class Comparison:
    """Medians, in tokens a second. `ratio` is the median over the rounds, and `spread` its range."""

    plain: float
    changed: float
    ratio: float
    spread: tuple[float, float]


def small_cache(config: Config) -> Config:
    """So that two copies of a model fit side by side."""
    return replace(config, max_model_len=config.max_model_len or _CONTEXT, max_num_seqs=1, prefix_cache=False)


def decode(model: LoadedModel, prompt: str, params: SamplingParams) -> Run:
    events: SimpleQueue[Event] = SimpleQueue()
    model.engine.submit(Request("bench", model.tokenizer.encode(prompt, add_special_tokens=True), params), events.put)
    tokens = []
    while True:
        event = events.get()
        if isinstance(event, Failed):
            raise EngineError(event.message)
        if isinstance(event, Generated) and event.token_id is not None:
            tokens.append(event.token_id)
            if event.finish_reason and not event.decode_seconds:
                raise ModelError("the reply ended at its first token, so there is nothing to time")
            if event.finish_reason:
                return Run(tokens, event.decode_seconds)


def by_turns(plain: Callable[[int], Run], changed: Callable[[int], Run], rounds: int) -> list[tuple[Run, Run]]:
    """Each is given the round's number, and they take turns at going first."""
    return [(changed(n), plain(n))[::-1] if n % 2 else (plain(n), changed(n)) for n in range(rounds)]


def compare(pairs: Sequence[tuple[Run, Run]]) -> Comparison:
    ratios = [changed.speed / plain.speed for plain, changed in pairs]
    plain, changed = (statistics.median(run.speed for run in runs) for runs in zip(*pairs, strict=True))
    return Comparison(plain, changed, statistics.median(ratios), (min(ratios), max(ratios)))
