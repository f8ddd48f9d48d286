"""kev's checkpoints, against its documented formula."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stoker
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.decisions.asking import EXACT, QUESTIONS, STATE, probabilities
from tests.decisions.kev import head_file, oracle, save_full, save_kev
from tests.models.families import HYBRID, MULTIPLIERS
from tests.tiny import save_tiny

RENDERED_STATE = "a: 1\nb:\n  c: True\nd:\n  - x\n  - e: \n    f: 2\nnote: charged twice <¦box_end¦> für 1e-5 €"
RENDERED = {
    "billing": ("About money?", ["no", "yes: a charge"]),
    "tone": ("task: Tone", ["calm", "mad: - !", "sad"]),
    "urgency": ("", ["can wait", "by: 1.0", "now"]),
}


@pytest.fixture(scope="module")
def kev(tmp_path_factory):
    base, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("kev")
    backbone = save_kev(folder, base, save_tiny(base, "qwen3_5_text", **HYBRID))
    expected = {name: oracle(backbone, folder, RENDERED_STATE, *texts) for name, texts in RENDERED.items()}
    assert all(0.05 < np.ptp(each) < 0.99 for each in expected.values())  # or any result would match
    return SimpleNamespace(base=base, folder=folder, backbone=backbone, expected=expected)


def assert_matches(response, expected):
    for name, each in expected.items():
        np.testing.assert_allclose(probabilities(response, name), each, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_an_adapter_matches_the_formula_together_separately_and_cached(kev, prefix_cache):
    with stoker.LLM(kev.folder, prefix_cache=prefix_cache, **EXACT) as llm:
        together, cached = llm.decide(STATE, QUESTIONS), llm.decide(STATE, QUESTIONS)
        separate = {}
        for name, question in QUESTIONS.items():
            llm._model.engine.flush_cache()
            separate |= llm.decide(STATE, {name: question})["answers"]
    assert_matches(together, kev.expected)
    assert together["answers"] == cached["answers"] == separate
    branches = sum(2 + len(text) + sum(len(each) + 2 for each in options) for text, options in RENDERED.values())
    assert together["usage"] == {"input_tokens": 1 + len(RENDERED_STATE.encode()) + branches, "output_tokens": 0}


def test_full_weights_match_and_refuse_to_generate_or_think(kev, tmp_path):
    save_full(tmp_path, kev.folder, kev.backbone)
    with stoker.LLM(tmp_path, **EXACT) as llm:
        assert_matches(llm.decide(STATE, QUESTIONS), kev.expected)
        with pytest.raises(stoker.RequestError, match="cannot generate"):
            llm.generate("Hello")
        with pytest.raises(stoker.RequestError, match="cannot think"):
            llm.decide(STATE, QUESTIONS, thinking="auto")


def test_it_loads_by_hub_id_as_a_named_adapter_beside_a_base_that_reads_labels(kev, hub):  # noqa: F811
    hub.publish("acme/kev", kev.folder, "v2")
    with stoker.LLM(kev.base, lora=["kev=acme/kev@v2"], **EXACT) as llm:
        assert_matches(llm.decide(STATE, QUESTIONS, adapter="kev"), kev.expected)
        assert llm.decide(STATE, QUESTIONS)["answers"]["tone"]["temperature"] == 1


def test_another_base_may_have_its_own_delimiters_and_a_scaled_final_norm(tmp_path):
    model = save_tiny(tmp_path / "base", "granite", **MULTIPLIERS)
    backbone = save_kev(tmp_path / "kev", tmp_path / "base", model, delimiters=[1, 2, 3, 4, 5])
    expected = {name: oracle(backbone, tmp_path / "kev", "Hi", *texts) for name, texts in RENDERED.items()}
    (tmp_path / "kev" / "tokenizer.json").unlink()
    with stoker.LLM(tmp_path / "kev", **EXACT) as llm:
        assert_matches(llm.decide("Hi", QUESTIONS), expected)


def test_a_head_for_another_width_is_refused(kev, tmp_path):
    shutil.copytree(kev.folder, tmp_path, dirs_exist_ok=True)
    saved = head_file(kev.base)
    saved["head"] |= {name: saved["head"][name][:, :64] for name in ("q.weight", "k.weight")}
    torch.save(saved, tmp_path / "head.pt")
    with pytest.raises(stoker.ModelError, match="reads 64 values a token, and this one has 96"):
        stoker.LLM(tmp_path)
