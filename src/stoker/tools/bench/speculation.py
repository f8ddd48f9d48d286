"""What speculation gains on a copy-and-edit task, and loses on free prose."""

from contextlib import closing
from dataclasses import dataclass, replace

from stoker.config import Config
from stoker.engine.request import SamplingParams
from stoker.llm.loading import LoadedModel, load_model
from stoker.tools.bench.decoding import Comparison, by_turns, compare, decode, small_cache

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


@dataclass(frozen=True)
class Speedup:
    task: str
    speeds: Comparison
    drafted: int
    accepted: int
    identical: bool


def measure_speculation(config: Config, tokens: int, rounds: int) -> list[Speedup]:
    config = small_cache(config)
    plain = load_model(replace(config, draft=None))
    with closing(plain.engine):
        drafting = load_model(replace(config, draft=config.draft or "ngram"))
        with closing(drafting.engine):
            return [_measure(task, plain, drafting, tokens, rounds) for task in _TASKS]


def _measure(task: str, plain: LoadedModel, drafting: LoadedModel, tokens: int, rounds: int) -> Speedup:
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
