"""Two ways of decoding, timed by turns so that a drift in the machine's speed falls on both."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from queue import SimpleQueue

from stoker.config import Config
from stoker.engine.request import Delta, Event, Failed, Request, SamplingParams
from stoker.errors import EngineError, ModelError
from stoker.llm.loading import load_model
from stoker.llm.model import Model

_CONTEXT = 2048


_CODE = '''def summarise(rows, limit):
    """Counts the orders of each customer, and returns the busiest."""
    counts = {}
    for row in rows:
        name = row["customer"].strip().lower()
        if not name or row["status"] == "cancelled":
            continue
        counts[name] = counts.get(name, 0) + row["quantity"]
    ranked = sorted(counts.items(), key=lambda pair: pair[1], reverse=True)
    if len(ranked) > limit:
        print(f"Showing {limit} of {len(ranked)} customers")
    return ranked[:limit]


def overdue(rows, today, limit):
    """Finds the orders that should have shipped by now."""
    late = [row for row in rows if row["due"] < today and not row["shipped"]]
    late.sort(key=lambda row: (row["due"], row["customer"]))
    for row in late[:limit]:
        print(row["id"], row["customer"], (today - row["due"]).days)
    return len(late)
'''
_EDIT = (
    f"Here is some code:\n\n```python\n{_CODE}```\n\n"
    "Here is the same code, with `rows` renamed to `orders` and `row` renamed to `order`:\n\n"
    "```python\ndef summarise(orders, limit):\n"
)
_PROSE = "The lighthouse keeper had not seen a ship for eleven weeks when, one grey morning in March,"
# Prose is sampled, since a small model that is greedy repeats itself, which would flatter lookup.
_TASKS = {"copy and edit": (_EDIT, 0.0), "free prose": (_PROSE, 0.8)}
_BOOK = {
    "title": {"type": "string", "maxLength": 60},
    "year": {"type": "integer", "minimum": 1500, "maximum": 2030},
    "genre": {"enum": ["novel", "poetry", "history", "science"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "summary": {"type": "string"},
}
_SCHEMA = {
    "type": "array",
    "minItems": 100,  # so that the reply is as long as the free one
    "items": {"type": "object", "properties": _BOOK, "required": list(_BOOK), "additionalProperties": False},
}
_PROMPT = "A JSON list of famous books, each with a title, a year, a genre, tags and a summary:\n\n"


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


def decode(model: Model, prompt: str, params: SamplingParams) -> Run:
    events: SimpleQueue[Event] = SimpleQueue()
    model.engine.submit(Request("bench", model.tokenizer.encode(prompt, add_special_tokens=True), params), events.put)
    tokens = []
    while True:
        event = events.get()
        if isinstance(event, Failed):
            raise EngineError(event.message)
        if isinstance(event, Delta) and event.token_id is not None:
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


@dataclass(frozen=True)
class Speedup:
    task: str
    speeds: Comparison
    drafted: int
    accepted: int
    identical: bool


def measure_speculation(config: Config, tokens: int, rounds: int) -> list[Speedup]:
    config = small_cache(config)
    plain = load_model(replace(config, draft="none"))
    with closing(plain.engine):
        drafting = load_model(replace(config, draft=config.draft or "auto"))
        with closing(drafting.engine):
            return [_measure(task, plain, drafting, tokens, rounds) for task in _TASKS]


def _measure(task: str, plain: Model, drafting: Model, tokens: int, rounds: int) -> Speedup:
    (prompt, temperature), before = _TASKS[task], drafting.engine.stats()
    params = SamplingParams(max_tokens=tokens, temperature=temperature, repetition_penalty=1, ignore_eos=True)
    pairs = by_turns(
        lambda seed: decode(plain, prompt, replace(params, seed=seed)),
        lambda seed: decode(drafting, prompt, replace(params, seed=seed)),
        rounds,
    )
    after = drafting.engine.stats()
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    return Speedup(task, compare(pairs), drafted, accepted, all(a.tokens == b.tokens for a, b in pairs))


def measure_structured(config: Config, tokens: int, rounds: int) -> Comparison:
    model = load_model(replace(small_cache(config), draft=config.draft or "none"))
    params = SamplingParams(max_tokens=tokens, temperature=0.8, ignore_eos=True)
    with closing(model.engine):
        pairs = by_turns(
            lambda seed: decode(model, _PROMPT, replace(params, seed=seed)),
            lambda seed: decode(model, _PROMPT, replace(params, seed=seed, json_schema=_SCHEMA)),
            rounds,
        )
    return compare(pairs)
