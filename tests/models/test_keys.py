"""Every key of a config or a GGUF file is honoured, known to be harmless, refused or reported."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import stoker
from stoker.checkpoint.gguf.architectures import ARCHITECTURES
from stoker.checkpoint.gguf.keys import treatment
from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.llm.bundle import open_program
from stoker.models import FAMILIES, ignored_keys, trace
from stoker.models.encoder import ENCODERS
from stoker.models.wrappers import WRAPPERS
from tests.checkpoint.builders import refusal, write_folder, write_gguf
from tests.encoders import declare, save_classifier, save_embedder
from tests.models.gguf_files import save_gguf
from tests.tiny import assert_matches_transformers, save_tiny


def configure(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_key_of_the_gguf_package_is_in_a_list(name):
    # A vision or audio tower is a file of its own, whose architecture is refused.
    groups = [each for title, each in vars(gguf.Keys).items() if isinstance(each, type) and "Clip" not in title]
    keys = [key for group in groups for title, key in vars(group).items() if title.isupper() and isinstance(key, str)]
    assert len(keys) > 200
    for architecture in filter(None, (ARCHITECTURES[name], ARCHITECTURES[name].with_experts)):
        assert [key for key in keys if not treatment(key.removeprefix("{arch}."), architecture)] == []


@pytest.mark.parametrize("model_type", [*FAMILIES, *ENCODERS, *WRAPPERS])
def test_every_key_of_transformers_configs_is_in_a_list(tmp_path, model_type):
    config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    for section in (config, config.get("text_config", {})):
        section |= {key: 0 for key, value in section.items() if value is None}  # null sets nothing
    assert ignored_keys(open_checkpoint(str(write_folder(tmp_path, config=config | {"quantization_config": {}})))) == []


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_moe", "qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
        {"model_type": "qwen3_5", "language_model_only": False, "text_config": {"output_gate_type": "swish"}},
        {"model_type": "bert", "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
    ],
)
def test_keys_that_published_configs_add(tmp_path, config):
    assert ignored_keys(open_checkpoint(str(write_folder(tmp_path, config=config)))) == []


def test_suppressed_tokens_are_not_drawn(tmp_path, caplog):
    def theirs(**banned):
        return model.generate(torch.tensor([[5, 6]]), do_sample=False, max_new_tokens=8, **banned)[0, 2:].tolist()

    model = save_tiny(tmp_path)
    first = theirs()[0]
    banned = {"suppress_tokens": [first, 10**6], "bad_words_ids": [[theirs(suppress_tokens=[first])[0]]]}
    configure(tmp_path, "generation_config.json", **banned)
    with stoker.LLM(tmp_path, kv_cache_dtype="f32", threads=1) as llm:
        assert list(llm.generate([5, 6], temperature=0, max_tokens=8).choices[0].token_ids) == theirs(**banned)
    assert "does not apply" not in caplog.text
    configure(tmp_path, "generation_config.json", bad_words_ids=[[1, 2]])
    assert "may name only single tokens" in refusal(open_checkpoint, str(tmp_path))


def test_unknown_keys_get_one_line(tmp_path, caplog):
    path, _ = save_gguf(tmp_path, "llama", edit=lambda keys, _: keys.update({"novel": 1, "ssm.state_size": 128}))
    configure(tmp_path, novel=1, residual_multiplier=0.5, unset=None, rope_parameters={"rope_theta": 1e4, "twist": 2})
    configure(tmp_path, "generation_config.json", no_repeat_ngram_size=3, num_beams=1)
    expected = {
        path: ["llama.novel"],
        tmp_path: ["no_repeat_ngram_size", "rope_parameters.twist", "novel", "residual_multiplier"],
    }
    for model, keys in expected.items():
        caplog.clear()
        open_program(Config(model=str(model)))
        assert caplog.messages == [f"{model}: stoker does not apply these settings: {keys}"]


@pytest.mark.parametrize(
    ("architecture", "key", "harmless", "refused"),
    [
        ("llama", "attention.causal", True, False),
        ("llama", "pooling_type", 0, 4),
        ("qwen2", "attention.max_alibi_bias", 0.0, 8.0),
        ("qwen3", "final_logit_softcapping", 0.0, 30.0),
        ("llama", "embedding_scale", 1.0, 12.0),
        ("llama", "num_loops", 0, 2),
        ("granite", "rope.scaling.finetuned", True, False),
    ],
)
def test_gguf_keys_that_are_refused(tmp_path, architecture, key, harmless, refused):
    def opened(value):
        return open_checkpoint(str(write_gguf(tmp_path / "m.gguf", architecture=architecture, settings={key: value})))

    assert opened(harmless).ignored_keys == ()
    assert f"sets {architecture}.{key}" in refusal(opened, refused)


@pytest.mark.parametrize("save", [save_tiny, save_embedder, save_classifier])
@pytest.mark.parametrize(("key", "value"), [("is_causal", False), ("use_bidirectional_attention", True)])
def test_a_decoder_that_looks_ahead_is_refused(tmp_path, save, key, value):
    save(tmp_path, "qwen3")
    configure(tmp_path, **{key: not value})
    assert trace(open_checkpoint(str(tmp_path))).causal
    configure(tmp_path, **{key: value})
    assert f"sets {key}" in refusal(trace, open_checkpoint(str(tmp_path)))


@pytest.mark.parametrize(("number", "mode"), [(1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_gguf_pooling(tmp_path, number, mode):
    path, _ = save_gguf(tmp_path, "llama", edit=lambda keys, _: keys.update(pooling_type=number))
    declare(tmp_path, {"pooling_mode": mode}, "Normalize")
    with stoker.LLM(path, kv_cache_dtype="f32") as file, stoker.LLM(tmp_path, kv_cache_dtype="f32") as folder:
        np.testing.assert_allclose(file.embed("a slow dog"), folder.embed("a slow dog"), atol=1e-5)


def test_a_tied_model_that_stores_only_its_head(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in open_checkpoint(str(tmp_path)).weights
    assert_matches_transformers(tmp_path, model)
    configure(tmp_path, tie_word_embeddings=False)
    assert "embed_tokens.weight is missing" in refusal(trace, open_checkpoint(str(tmp_path)))


def test_a_tied_encoder_that_stores_only_its_head(tmp_path):
    model = save_embedder(tmp_path, "roberta", transformers.AutoModelForMaskedLM).model
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(str(tmp_path))
    assert "roberta.embeddings.word_embeddings.weight" not in checkpoint.weights
    table = trace(checkpoint).projections()[0].weight.floats()
    np.testing.assert_array_equal(table, model.get_input_embeddings().weight.detach())
