import itertools

import numpy as np
import pytest

from stoker.bench.experts import lru_misses, measure_experts, optimal_misses
from stoker.config import Config
from stoker.placement.experts.policy import SlotTable
from tests.placement.experts.rig import routes
from tests.support import GRANITE, shared


def misses(table, trace):
    return sum(len(table.admit(layer, each[None], True)) for step in trace for layer, each in enumerate(step))


@pytest.mark.parametrize("slots", [32, 100])
def test_it_lies_between_lru_and_the_optimum(slots):
    trace = routes(200, 8, 32, 8)
    visits = [[(layer, expert) for expert in each] for step in trace.tolist() for layer, each in enumerate(step)]
    ours = misses(SlotTable([32] * 8, slots), trace)
    assert sum(optimal_misses(visits, slots)) < ours < 0.95 * sum(lru_misses(visits, slots))


def test_the_optimum_is_what_a_full_search_finds():
    rng = np.random.default_rng(0)
    for _ in range(20):
        visits = [[(index % 2, each) for each in rng.permutation(3)[:2].tolist()] for index in range(8)]
        costs = {frozenset(): 0}
        for visit in map(frozenset, visits):
            before, costs = costs, {}
            for cached, cost in before.items():
                for kept in itertools.combinations(cached - visit, min(2, len(cached - visit))):
                    after = visit | set(kept)
                    costs[after] = min(costs.get(after, 99), cost + len(visit - cached))
        assert sum(optimal_misses(visits, 4)) == min(costs.values())


def test_a_prompt_leaves_the_hot_experts_cached():
    table, trace = SlotTable([32] * 16, 200), routes(200, 16, 32, 8)
    misses(table, trace)
    hot = np.array([np.bincount(trace[-100:, layer].ravel(), minlength=32) > 60 for layer in range(16)])
    prompt = np.random.default_rng(0).integers(0, 32, (512, 8), np.int32)
    for layer in range(16):
        table.admit(layer, prompt, False)
        assert (table.slots[layer] >= 0).all()
    assert hot.sum() > 40
    assert (table.slots[hot] >= 0).all()


@pytest.mark.slow
def test_it_beats_lru_on_granite_with_text_that_it_was_not_tuned_on():
    config = Config(model=GRANITE, expert_memory=921 << 20)
    figures = measure_experts(config, shared("data/boolq/dev.jsonl"), prompt=64, tokens=64)
    print(f"\n{figures}")
    assert figures.optimal_miss_rate < figures.miss_rate < figures.lru_miss_rate
