"""Whole models through `stoker.LLM`, with torch on the CPU standing for the device."""

from dataclasses import replace

import numpy as np
import pytest

import stoker
from stoker.backends import staged
from stoker.backends.experts.tiers import ExpertTiers
from tests.backends.experts.rig import sizes_of
from tests.models.families import SMALL
from tests.support import GRANITE
from tests.tiny import random_tokens, save_tiny

STRATEGIES = ("offload", "cpu", "hybrid", "auto")


def generate(model, strategy, prompt, *, sampling, **settings):
    """The tokens, the logprobs of the prompt and of them, and the tiers."""
    built, adaptive = [], strategy == "auto"

    def tiers(plan, *arguments):  # `auto` is planned as on a GPU that is too small: the stand-in never is
        built.append(ExpertTiers(replace(plan, adaptive=adaptive), *arguments))
        return built[-1]

    settings = {"backend": "torch", "device": "cpu", "kv_cache_dtype": "f32", "max_model_len": 256} | settings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staged, "ExpertTiers", tiers)
        with stoker.LLM(str(model), moe_strategy="offload" if adaptive else strategy, **settings) as llm:
            options = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True} | sampling
            result = llm.generate(prompt, **options)
    steps = [*result.prompt_logprobs[1:], *(step for choice in result.choices for step in choice.logprobs)]
    return [step.token_id for step in steps], np.array([step.logprob for step in steps]), built[0]


def assert_strategies_match(model, prompt, tokens, *, with_cpu=1e-4, bias=None, **settings):
    settings["sampling"] = {"max_tokens": tokens, "logit_bias": bias}
    expected_ids, expected, tiers = generate(model, "resident", prompt, **settings)
    assert not tiers.devices
    for strategy in STRATEGIES:
        ids, found, tiers = generate(model, strategy, prompt, **settings)
        cache = tiers.devices["cpu"].cache
        assert cache.slots < cache.state.slots.numel()
        assert (cache.state.slots >= 0).any() == (strategy != "cpu")
        print(f"\n{strategy}: logprobs within {np.abs(found - expected).max():.1e} of resident")
        assert ids == expected_ids
        np.testing.assert_allclose(found, expected, atol=1e-4 if strategy == "offload" else with_cpu, rtol=0)
        del tiers, cache


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save_tiny(folder, "mixtral", **SMALL["mixtral"], num_hidden_layers=3)
    return folder


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_biases_and_weighed_inputs(tmp_path, family):
    save_tiny(tmp_path, family, **SMALL[family])
    assert_strategies_match(tmp_path, random_tokens(80), 4, max_num_batched_tokens=64)


def test_nvfp4(tmp_path):
    """The CPU rounds activations to int8 for quantised weights, which can tip a near tie.

    So every expert is routed, and the reply is forced.
    """
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    save_tiny(tmp_path, "mixtral", **SMALL["mixtral"] | {"num_local_experts": 4, "num_experts_per_tok": 4}, **shape)
    assert_strategies_match(tmp_path, random_tokens(80), 4, with_cpu=0.05, bias={7: 100}, quant="nvfp4")


def test_auto_changes_strategy_in_mid_reply(mixtral):
    sampling = {"max_tokens": 60, "temperature": 1.0, "seed": 0}
    (ids, logprobs, _), (found_ids, found, tiers) = (
        generate(mixtral, strategy, random_tokens(8), sampling=sampling) for strategy in ("resident", "auto")
    )
    assert tiers.devices["cpu"]._decode._splits, "hybrid was never tried"
    assert found_ids == ids
    np.testing.assert_allclose(found, logprobs, atol=1e-4, rtol=0)


def test_checking_guesses_fills_the_cache_as_decoding_does(mixtral, monkeypatch):
    steps, begin_step = [], ExpertTiers.begin_step
    monkeypatch.setattr(ExpertTiers, "begin_step", lambda self, *step: (steps.append(step), begin_step(self, *step)))
    generate(mixtral, "offload", [7] * 20, sampling={"max_tokens": 24, "logit_bias": {7: 100}}, draft="ngram")
    after_prompt = steps[steps.index((20, False)) + 1 :]
    assert max(rows for rows, _ in after_prompt) > 1
    assert all(decoding for _, decoding in after_prompt)


def test_all_three_tiers_give_what_the_native_back_end_does(mixtral):
    sampling, prompt = {"max_tokens": 8, "n": 3, "seed": 0, "temperature": 1.0, "ignore_eos": True}, random_tokens(50)
    with stoker.LLM(str(mixtral), kv_cache_dtype="f32") as llm:
        expected = [token for choice in llm.generate(prompt, **sampling).choices for token in choice.token_ids]
    ids, _, tiers = generate(
        mixtral, "hybrid", prompt, sampling=sampling, expert_memory=sizes_of(mixtral).least_host_bytes
    )
    assert tiers.host.disk.slots == 8
    assert ids == prompt[1:] + expected


@pytest.mark.slow
def test_granite():
    assert_strategies_match(GRANITE, "The keeper of the lighthouse counted its", 3)
