import itertools
import random
import sys

import numpy as np
import pytest

from stoker.engine.cache import slots
from stoker.engine.cache.blocks import Cache, CacheBudget, CacheLimit
from stoker.engine.request import Failed, Group, Media, Probe
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach
from tests.engine import simulated
from tests.engine.fake import VOCAB, Eager, FlakyRunner, add, finish, new_core, replies

LAYOUTS = {
    "full": CacheLayout(4, (Reach(),), (10,)),
    "windowed": CacheLayout(4, (Reach(6),), (10,)),
    "mixed": CacheLayout(4, (Reach(), Reach(7), Reach(10, chunked=True)), (10, 30, 20)),
    "recurrent": CacheLayout(4, (Reach(),), (10,), state_bytes=25),
}
FULL, RECURRENT = LAYOUTS["full"], LAYOUTS["recurrent"]
AMPLE = CacheBudget(10**6, 10**5, 10**5)
LONGEST = 72


@pytest.fixture(autouse=True)
def discard_freed_slots(monkeypatch):
    monkeypatch.setattr(slots, "_WARM_BYTES", 20)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def random_request(rng, earlier):
    base = rng.choice(earlier)
    prompt = (base[: rng.randint(0, len(base) + 5)] + rng.choices(range(VOCAB), k=rng.choice([0, 1, 9, 30])))[:56] or [
        0
    ]
    params = {"n": rng.choice([1, 1, 2, 5]), "max_tokens": rng.randint(0, 16), "seed": rng.randrange(9), "logprobs": 0}
    params["presence_penalty"] = len(prompt) % 2
    return prompt, params | {"prompt_logprobs": rng.choice([None, None, None, 0]), "stop": rng.choice([(), "aba"])}


def random_group(rng, earlier, name):
    """Replies and probes that begin alike, and may hold one of two pictures. Some are alone."""
    start, size = random_request(rng, earlier)[0][:40], rng.choice([1, 2, 6])
    for _ in range(size):
        prompt, params = start + tokens(rng.choice([0, 1, 7, 16]), rng.random()), random_request(rng, earlier)[1]
        if rng.random() < 0.6:
            first = rng.choice(range(len(prompt))[-rng.choice([1, 4, 60]) :])
            params = {"probe": Probe(positions=range(first, len(prompt), 3), mean=rng.random() < 0.5)}
        if len(start) > 12:
            picture = rng.choice([1, 1, 1, 2])
            rows = np.arange(6, dtype=np.float32)[:, None] + 10 * picture
            params["media"] = [Media(3, rows, bytes([picture]), (2, 3))]
        yield prompt, params | {"adapter": rng.choice([-1, -1, -1, 0]), "group": Group(name, size)}


def random_budget(rng, layout, max_tokens, longest=LONGEST):
    """Half the time each pool has its own size, from the least that holds one sequence."""
    total, counts = int(layout.peak_bytes(longest, max_tokens) * rng.choice([1, 1, 1.5, 4])), None
    if rng.random() < 0.5:
        least = [*(layout.peak_pages(reach, longest, max_tokens) + 1 for reach in layout.reaches), 2]
        counts = tuple(int(count * rng.choice([1, 1.5, 4])) for count in least[: len(layout.slot_bytes)])
        total = sum(count * size for count, size in zip(counts, layout.slot_bytes, strict=True))
    return CacheBudget(total, rng.choice([0, total // 4, total]), rng.choice([0, 60, total]), counts)


def random_draft_model(rng):
    layout, step_tokens = rng.choice(list(LAYOUTS.values())), rng.choice([5, 64])
    budget = random_budget(rng, layout, step_tokens, rng.choice([30, LONGEST]))
    runner = FlakyRunner(layout, budget, rng, rng.choice([0, 0.03]), wrong=0.3)
    return DraftModel(runner, Cache(layout, runner, budget), rng.choice([50, LONGEST]), step_tokens)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 48))])
@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_any_traffic_gives_an_idle_engines_answers_and_leaks_nothing(overlap, kind, seed, caplog):
    rng, layout = random.Random(f"{kind} {seed}"), LAYOUTS[kind]
    max_tokens, max_sequences = rng.choice([1, 3, 8, 32, 32]), rng.choice([1, 3, 16])
    budget, draft = random_budget(rng, layout, max_tokens), random_draft_model(rng)
    runner = FlakyRunner(layout, budget, rng, failing=0.05 * (seed % 3 == 0))
    speculator = Eager([Lookup(), draft], 6, rng) if seed % 2 and not overlap else None
    options = {"speculator": speculator, "clock": itertools.count().__next__}
    core = new_core(layout, budget, max_sequences, max_tokens, runner, overlap, **options)
    cache, requests, earlier = core.scheduler.cache, {}, [[]]
    for turn in range(250):
        if rng.random() < 0.12:
            prompt, params = random_request(rng, earlier)
            requests[str(turn)] = prompt, params, add(core, str(turn), prompt, **params)
        if seed % 4 > 1 and rng.random() < 0.04:
            for index, (prompt, params) in enumerate(random_group(rng, earlier, str(turn))):
                requests[f"{turn}.{index}"] = prompt, params, add(core, f"{turn}.{index}", prompt, **params)
        if core.tasks and rng.random() < 0.02:
            core.abort(name := rng.choice(list(core.tasks)))
            del requests[name]
        if seed % 3 == 1 and rng.random() < 0.1:
            core.scheduler.limit(CacheLimit(*rng.choices([0, 1, budget.total // 3, budget.total], k=2)))
        earlier = earlier[-6:] + [[max(0, token) for token in each.tokens] for each in core.scheduler.running[:1]]
        core.step()
        assert cache.used_bytes <= budget.total
        assert cache.idle_page_bytes <= budget.idle
    core.scheduler.limit(CacheLimit(cache.limit.running or 1, cache.limit.idle))
    finish(core)

    assert all(sum(batch) <= max_tokens and len(batch) <= max_sequences for batch in core.runner.batches)
    for prompt, params, events in requests.values():
        alone = new_core(FULL, CacheBudget(10**6, 0), max_tokens=64)
        expected = add(alone, "alone", prompt, **params | {"group": None})
        finish(alone)
        assert replies(events) == replies(expected)
    assert not core.tasks
    assert cache.available_bytes == budget.total
    core.flush_cache()
    assert cache.used_bytes == draft.shadows.cache.used_bytes == 0
    assert all("MemoryError" in line for line in caplog.messages if "draft model failed" in line)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_tokens_that_see_one_another_are_never_spread_over_steps(overlap, seed):
    rng, layout = random.Random(seed), LAYOUTS[("full", "windowed", "mixed")[seed % 3]]
    max_tokens, requests = rng.choice([10, 12, 32]), []
    core = new_core(layout, random_budget(rng, layout, max_tokens), 16, max_tokens, overlap=overlap)
    for turn in range(25):
        prompt, size = tokens(25) + tokens(rng.choice([0, 1, 9]), turn), rng.choice([1, 3])
        pictures = [(3, rng.choice([1, 2])), (rng.choice([13, 15]), rng.choice([1, 2]))]
        media = [Media(at, np.full((10, 1), each, np.float32), bytes([each]), None, True) for at, each in pictures]
        for index in range(size):
            params = {"media": media, "max_tokens": rng.randint(1, 20), "n": rng.choice([1, 4]), "logprobs": 0}
            requests.append(
                (prompt, params, add(core, f"{turn}.{index}", prompt, group=Group(str(turn), size), **params))
            )
        for _ in range(rng.randrange(8)):
            core.step()
    finish(core)

    assert all(sum(batch) <= max_tokens for batch in core.runner.batches)
    for prompt, params, events in requests:
        expected = add(alone := new_core(FULL, CacheBudget(10**6, 0), max_tokens=64), "alone", prompt, **params)
        finish(alone)
        assert replies(events) == replies(expected) and sum(batch == [10] for batch in alone.runner.batches) >= 2


def run(core, prompt, **params):
    events = add(core, "request", prompt, **params)
    finish(core)
    return events


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_reply_is_reused_to_the_token(kind):
    core, prompt = new_core(LAYOUTS[kind], AMPLE), tokens(21)
    reply = [event.token_id for event in run(core, prompt, max_tokens=9)[1:]]
    assert run(core, prompt + reply + tokens(5))[0].cached_tokens == 29
    assert run(core, prompt)[0].cached_tokens == 20


def test_a_prefix_is_found_inside_a_page():
    core = new_core(FULL, AMPLE)
    run(core, [0] * 18)
    assert run(core, [0] * 13 + [1] * 5)[0].cached_tokens == 13


def test_recurrent_state_is_saved_where_prompts_diverge():
    core = new_core(RECURRENT, AMPLE)
    prompts = [[0] * 13 + ending for ending in ([1] * 5, [2] * 5, [1, 2, 1])]
    assert [run(core, prompt)[0].cached_tokens for prompt in prompts] == [0, 0, 13]


@pytest.mark.parametrize("layout", [FULL, RECURRENT])
def test_prompts_that_arrive_together_compute_their_common_start_once(layout):
    core = new_core(layout, AMPLE, max_tokens=256)
    requests = [add(core, str(end), [0] * 50 + end, max_tokens=1) for end in ([1, 1], [2, 1], [2, 2])]
    finish(core)
    assert [events[0].cached_tokens for events in requests] == [0, 50, 50]


def test_choices_share_one_prefill():
    core = new_core(FULL, CacheBudget(10**6, 0), max_tokens=64)
    run(core, tokens(30), n=4, max_tokens=3)
    assert core.runner.batches == [[30], [1] * 4, [1] * 4]


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt():
    core = new_core(FULL, AMPLE, max_tokens=32)
    stream = add(core, "stream", [1], max_tokens=50)
    core.step()
    long, short = add(core, "long", [0] * 300), add(core, "short", [2] * 6)
    for _ in range(10):
        core.step()
    assert len(stream) == 12
    assert short[-1].finish_reason == "length"
    assert not long


def test_a_window_holds_only_its_own_pages():
    core = new_core(LAYOUTS["windowed"], CacheBudget(10**6, 0))
    add(core, "request", tokens(100), max_tokens=100)
    while core.scheduler:
        core.step()
        assert core.scheduler.cache.used_bytes <= 3 * 10


def test_a_full_cache_preempts_and_everything_finishes():
    core = new_core(FULL, CacheBudget(FULL.peak_bytes(44, 16), 0))
    requests = [add(core, str(seed), tokens(4, seed), max_tokens=40) for seed in range(3)]
    finish(core)
    assert core.scheduler.preemptions > 0
    assert [len(events) for events in requests] == [41] * 3


def test_a_failed_step_fails_its_own_requests_and_no_others(monkeypatch):
    core = new_core(FULL, AMPLE, max_sequences=1)
    first, second = add(core, "first", tokens(9)), add(core, "second", tokens(9))
    with monkeypatch.context() as broken:
        broken.setattr(core.runner, "step", lambda batch: 1 / 0)
        core.step()
    finish(core)
    assert first == [Failed("the model failed to run: division by zero")]
    assert (second[0].cached_tokens, second[-1].finish_reason) == (0, "length")


def test_a_plain_step_makes_few_calls_however_long_the_context():
    def calls(length):
        core, seen = new_core(simulated.LAYOUT, simulated.BUDGET, max_tokens=4096, runner=device), []
        add(core, "request", [0] * length)
        core.step()
        sys.setprofile(
            lambda frame, event, _: seen.append(event == "call" and "tests" not in frame.f_globals["__name__"])
        )
        core.step()
        sys.setprofile(None)
        return sum(seen)

    device = simulated.Device(simulated.Clock(), lambda batch: 0)
    assert calls(4001) == calls(1) < 70


def test_a_full_pool_of_states_evicts_snapshots_and_spares_pages():
    core = new_core(RECURRENT, CacheBudget(10**6, 10**5, 10**5, (1000, 3)))
    for first in range(VOCAB):
        run(core, [first] * 21)
    assert core.scheduler.cache.idle_page_bytes == 3 * 6 * 10
    assert run(core, [2] * 21)[0].cached_tokens == 20


@pytest.mark.parametrize("prompt", [5, 30])
def test_a_sequence_that_outgrows_a_pool_fails_and_does_not_spin(prompt):
    core = new_core(FULL, CacheBudget(10**6, 0, 0, (3,)))
    long, short = add(core, "long", tokens(prompt), max_tokens=50), add(core, "short", tokens(5))
    finish(core)
    assert long[-1] == Failed("the cache is too small to hold this sequence")
    assert short[-1].finish_reason == "length"


def test_a_client_with_many_prompts_does_not_hold_up_the_next():
    core = new_core(FULL, AMPLE, max_sequences=2)
    crowd = [add(core, f"crowd {turn}", tokens(9, turn), prompt_index=turn) for turn in range(200)]
    for index in range(20):
        events = add(core, f"alone {index}", tokens(3, index))
        for _ in range(12):
            core.step()
        assert events[-1].finish_reason
    assert all(crowd[:20]) and not crowd[-1]


@pytest.mark.parametrize("layout", [FULL, RECURRENT])
def test_salts_share_nothing_and_leave_nothing(layout):
    core = new_core(layout, AMPLE)
    found = []
    for salt in (b"a", b"b", b"", b"a"):
        events = add(core, "asked", tokens(30), salt=salt)
        finish(core)
        found.append(events[0].cached_tokens)
    assert found == [0, 0, 0, 29]
    core.flush_cache()
    assert not core.scheduler.cache._tree._roots


def test_a_limit_leaves_the_oldest_sequence_running_and_zero_leaves_none():
    core = new_core(FULL, AMPLE)
    first, second = (add(core, str(seed), tokens(20, seed), max_tokens=30) for seed in (1, 2))
    for _ in range(10):
        core.step()
    core.scheduler.limit(CacheLimit(running=1, idle=0))
    core.step()
    assert [each.task.id for each in core.scheduler.running] == ["1"]
    core.scheduler.limit(CacheLimit(running=0, idle=0))
    finish(core)
    assert (core.stats().cache_used_bytes, first[-1].finish_reason, second[-1].finish_reason) == (0, None, None)
    core.scheduler.limit(CacheLimit())
    finish(core)
    assert (len(first), len(second)) == (31, 31)


def test_eviction_does_not_look_at_running_pages_again_and_again(monkeypatch):
    running, idle = 400, 100  # pages
    core = new_core(FULL, CacheBudget(10 * (running + idle + 8), 10**6), max_tokens=10**4)
    add(core, "running", tokens(4 * running), max_tokens=4 * idle)
    core.step()
    add(core, "finished", tokens(4 * idle, seed=1), max_tokens=1)
    looks, in_use = [], slots.SlotPool.in_use
    monkeypatch.setattr(slots.SlotPool, "in_use", lambda pool, slot: looks.append(slot) or in_use(pool, slot))
    finish(core)
    assert core.stats().preemptions == 0
    assert idle // 2 < len(looks) <= running + 2 * idle
