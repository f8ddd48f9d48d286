import colorsys
import itertools
from pathlib import Path

import numpy as np
import pytest

from stoker.backends.cpu.loading import load_native
from stoker.backends.experts.host import HostExperts
from stoker.backends.experts.policy import SlotTable
from stoker.config import Config
from stoker.llm.bundle import open_program
from stoker.planning.hardware import probe_host
from stoker.planning.plan import ModelOutline
from stoker.planning.planner import plan_model
from stoker.tools.bench.experts import lru_misses, optimal_misses
from stoker.tools.corpus import read_chunks
from tests.backends.experts.rig import routes
from tests.support import GRANITE, shared
from tests.tiny import run_alone


def misses(table, trace):
    return sum(len(table.admit(layer, each[None], True)) for step in trace for layer, each in enumerate(step))


def three_policies(trace, experts, slots):
    """The misses of ours, of LRU and of the optimum."""
    visits = [[(layer, expert) for expert in each] for step in trace.tolist() for layer, each in enumerate(step)]
    ours = misses(SlotTable([experts] * trace.shape[1], slots), trace)
    return ours, sum(lru_misses(visits, slots)), sum(optimal_misses(visits, slots))


@pytest.mark.parametrize("slots", [32, 100])
def test_it_lies_between_lru_and_the_optimum(slots):
    ours, lru, optimum = three_policies(routes(200, 8, 32, 8), 32, slots)
    assert optimum < ours < 0.95 * lru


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


def granite_routes(text, tokens):
    """[token, layer, routed]. One prefill finds them, as routes do not depend on the batch."""
    config = Config(model=GRANITE, expert_memory=100 << 20, max_model_len=tokens, backend="native")
    checkpoint, program = open_program(config)
    plan = plan_model(ModelOutline(config, program), probe_host())
    experts = HostExperts(program.body, config.expert_memory, 1)
    experts.disk.log = []
    ids = read_chunks(text, checkpoint.load_tokenizer(), tokens, 1)[0]
    run_alone(load_native(config, program, plan.placement, experts=experts), ids)
    return np.stack([fetch.chosen for fetch in experts.disk.log], 1)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["Python source", pytest.param("data/boolq/dev.jsonl", id="BoolQ")])
def test_it_beats_lru_on_granite_with_text_that_it_was_not_tuned_on(text):
    trace = granite_routes(Path(colorsys.__file__) if text == "Python source" else shared(text), 256)
    for slots in (123, 307, 538):
        ours, lru, optimum = np.array(three_policies(trace, 32, slots)) / trace.size
        print(f"\n{text}, {slots} of 768 experts: {ours:.1%} misses, LRU {lru:.1%}, optimum {optimum:.1%}")
        assert optimum < ours < lru
