"""Speculation takes what pays and leaves what does not. The devices are simulated."""

import random

import pytest

from stoker.engine.cache.blocks import Cache
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.engine.speculation.speculator import Speculator
from tests.engine.fake import add, finish, new_core
from tests.engine.simulated import BUDGET, LAYOUT, Clock, Device, size

PROMPT, REPLY = 400, 400
COSTS = {
    "compute-bound": lambda batch: 0.009 * (0.72 + 0.28 * size(batch)),
    "bandwidth-bound": lambda batch: 0.03 * max(1, 0.8 + 0.06 * size(batch)),
    "graphs only for plain steps": lambda batch: 0.004 if size(batch) == len(batch.chunks) else 0.04,
}


def prose(seed=0):
    """Few words, so that short matches are common and mostly lead nowhere."""
    return random.Random(seed).choices(range(40), [1 / (rank + 2) for rank in range(40)], k=PROMPT + REPLY + 1)


def edited():
    source = random.Random(0).choices(range(2000), k=PROMPT)
    return [*source, *(token if index % 30 else 2001 for index, token in enumerate(source)), 0]


def speedup(cost, texts, draft=None, sequences=1):
    """Of decoding, for one reply to each text in turn. `draft` is a draft model's share of the cost, and of hits."""
    seconds = []
    for speculate in (False, True):
        clock, current, rng, drafters = Clock(), [], random.Random(1), [Lookup()]
        if draft:
            small = Device(
                clock,
                lambda batch: draft[0] * cost(batch),
                lambda at, rng=rng, current=current: current[at] + (rng.random() > draft[1]),
            )
            drafters.append(DraftModel(small, Cache(LAYOUT, small, BUDGET), 10_000, 256, clock))
        speculator = Speculator(drafters, 8, clock) if speculate else None
        device = Device(clock, cost, current.__getitem__)
        core = new_core(LAYOUT, BUDGET, 64, 512, device, speculator=speculator, clock=clock)
        seconds.append(0)
        for text in texts:
            current[:] = text
            events = add(core, "request", text[:PROMPT], max_tokens=REPLY, n=sequences)
            finish(core)
            assert [event.token_id for event in events[1:] if event.choice_index == 0] == text[PROMPT:-1]
            seconds[-1] += events[-1].decode_seconds
    return seconds[0] / seconds[1]


@pytest.mark.parametrize(("device", "least"), [("compute-bound", 1.8), ("bandwidth-bound", 3)])
def test_lookup_pays_on_an_edited_copy_even_after_prose(device, least):
    assert speedup(COSTS[device], [edited()]) > least
    assert speedup(COSTS[device], [prose(), prose(1), *[edited()] * 2]) > 2 / (1 + 1 / least)


@pytest.mark.parametrize("device", COSTS)
def test_lookup_costs_little_on_prose(device):
    assert speedup(COSTS[device], [prose(seed) for seed in range(4)]) > 0.97


def test_it_stops_where_even_right_guesses_are_too_dear():
    assert speedup(lambda batch: 0.002 * size(batch), [edited()] * 2, sequences=16) > 0.97


def test_a_good_draft_model_pays_and_a_bad_one_is_dropped():
    texts = [prose(seed) for seed in range(12)]
    assert speedup(COSTS["bandwidth-bound"], texts[:3], draft=(0.1, 0.8)) > 1.7
    assert speedup(COSTS["bandwidth-bound"], texts, draft=(0.35, 0.1)) > 0.97
