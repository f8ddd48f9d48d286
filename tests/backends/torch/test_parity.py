"""Families, formats and adapters on the torch back end, against transformers."""

import numpy as np
import pytest
import torch

import stoker
from tests.backends.torch.staging import open_on, with_adapters
from tests.checkpoint.quantized.schemes import SCHEMES
from tests.checkpoint.quantized.test_models import save_in_scheme
from tests.llm.adapters.test_results import EXACT, PROMPT, SAMPLING, worst_error
from tests.models.families import SMALL
from tests.models.test_families import CASES
from tests.support import SMOL
from tests.tiny import assert_matches_transformers, oracle_logprobs, random_tokens, run_alone, save_tiny


def slow_unless(quick, cases):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("case", slow_unless(SMALL, CASES))
def test_a_family_matches_transformers(device, tmp_path, case):
    model_type, changes = CASES[case]
    model = save_tiny(tmp_path, model_type, **SMALL[model_type] | changes)
    if "swiglu_limit" in changes and model.model.layers[0].mlp.experts.limit != changes["swiglu_limit"]:
        pytest.skip("this version of transformers ignores swiglu_limit")
    assert_matches_transformers(tmp_path, model, backend="torch", device=device, dtype="float32")


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantised_model_matches_its_decoded_weights(device, tmp_path, name):
    """Activations are not rounded to int8, so the tolerance is that of floats."""
    model, tokens = save_in_scheme(tmp_path, SCHEMES[name]), random_tokens(40)
    logits = torch.from_numpy(run_alone(open_on(device, tmp_path), tokens))
    np.testing.assert_allclose(logits.log_softmax(-1), oracle_logprobs(model, tokens), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_match_peft(device, tmp_path):
    oracles = with_adapters(tmp_path)[0]
    settings = EXACT | {"backend": "torch", "device": device, "dtype": "float32"}
    with stoker.LLM(tmp_path, lora={name: tmp_path / name for name in oracles}, **settings) as llm:
        for name, other in ("ab", "ba"):
            result = llm.generate(PROMPT, adapter=name, prompt_logprobs=0, n=2, **SAMPLING)
            assert worst_error(result, oracles[name]) < 1e-4
            assert worst_error(result, oracles[other]) > 0.01


@pytest.mark.slow
def test_a_real_model_matches_the_native_back_end():
    def answer(backend):
        with stoker.LLM(SMOL, backend=backend, kv_cache_dtype="f32") as llm:
            return llm.generate("The capital of France is", max_tokens=6, temperature=0, logprobs=0).choices[0]

    ours, native = answer("torch"), answer("native")
    assert ours.token_ids == native.token_ids
    np.testing.assert_allclose(*([each.logprob for each in own.logprobs] for own in (ours, native)), atol=1e-3)
