"""Whole models as a card runs them, with its check, warm-up and graphs, against the native back end."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from stoker.backends.runner import Batch, Readout
from stoker.planning.hardware import probe
from stoker.planning.plan import ExpertPlan
from stoker.tools.doctor import models
from stoker.tools.doctor.finding import Status
from stoker.tools.doctor.trial import Trial
from tests.backends.experts.rig import sizes_of
from tests.backends.torch.staging import Traffic, mixed_traffic, open_on
from tests.backends.torch.test_runner import HYBRID
from tests.models.families import SMALL
from tests.tiny import random_tokens

slow = pytest.mark.slow
# With random weights, these amplify rounding so much that transformers itself is off by 27 and 120 units of it.
ILL_CONDITIONED = ("gemma4_unified_text", "inkling2_loop_text")


def error_of_transformers(folder, dtype):
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder, attn_implementation="eager")
    with torch.no_grad():
        exact, rounded = (load(dtype=each)(torch.tensor([random_tokens(100)])).logits[0] for each in ("float32", dtype))
    return float(((rounded.float() - exact).std(1) / exact.std(1)).median())


@slow
@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_graphs_in_half_precision(card, small, caplog, record_property, family, dtype, bits):
    """By the median row, since rounding may tip a router."""
    folder, expected = small(family)
    caplog.clear()
    runner = open_on(card, folder, dtype=dtype, step_tokens=160, settings={"kv_cache_dtype": "f16"})
    error = float(np.median((mixed_traffic(runner) - expected).std(1) / expected.std(1)))
    record_property("error", error)
    assert error < (1.25 * error_of_transformers(folder, dtype) if family in ILL_CONDITIONED else 2**-bits * 16)
    in_graphs = not family.startswith(("inkling", "qwen4"))  # their attention has no Triton kernel
    assert bool(runner.stages[0].graph_shapes) == (not caplog.messages) == in_graphs


@slow
@pytest.mark.parametrize("name", models.CASES)
def test_each_strategy_with_graphs_and_without(card, name):
    found = list(models.check_model(Trial(probe()), name))
    assert [each.text for each in found if each.status != Status.OK] == []
    assert {each.topic for each in found} == {"Graphs", "Models"}


@pytest.mark.parametrize("setting", ["triton", "cuda_graphs"])
def test_triton_and_graphs_can_be_turned_off(card, small, setting):
    folder, expected = small(HYBRID)
    runner = open_on(card, folder, step_tokens=160, settings={setting: False})
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)
    assert runner.stages[0].captures == 0


def offloaded(card, folder, **plan):
    sizes = sizes_of(folder)
    budget = {card: sizes.least_device_bytes + 8 * sizes.slot_bytes}
    experts = ExpertPlan("offload", device_bytes=budget, pinned_bytes=sizes.total_bytes, **plan)
    return open_on(card, folder, step_tokens=160, sequences=8 if plan.get("lent_bytes") else 1, experts=experts)


def test_a_change_of_strategy_captures_no_graph(card, small, monkeypatch):
    monkeypatch.setattr("stoker.backends.experts.tiers._FIRST_TRIAL", 2)
    runner = offloaded(card, small(HYBRID)[0], adaptive=True)
    run, captures, strategies = Traffic(runner), runner.stages[0].captures, set()
    for count in (9, *[1] * 6):
        runner.step(Batch([run.chunk(0, count)], [Readout(count - 1, 0)]))
        strategies.add(runner.tiers.devices[card]._strategy)
    assert strategies == {None, "offload", "hybrid"}
    assert runner.stages[0].captures == captures


def test_after_slots_are_shed_graphs_wait_for_the_next_prompt(card, small):
    runner = offloaded(card, small(HYBRID)[0])
    run, [stage] = Traffic(runner), runner.stages
    assert "expert slots" in runner.shed_memory()
    captures = [stage.captures]
    for counts in ({0: 1}, {0: 1}, {1: 9}, {1: 1}):
        run(counts)
        captures.append(stage.captures)
    assert np.diff(captures).tolist() == [0, 0, 1, 0]


def test_the_prefill_reserve_is_lent_to_slots(card, small, caplog):
    folder, expected = small(HYBRID)
    runner = offloaded(card, folder, lent_bytes={card: 1 << 30})
    for _ in range(2):
        np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)
    cache = runner.tiers.devices[card].cache
    assert cache.state.slots.max() >= cache.slots
    assert not caplog.messages
