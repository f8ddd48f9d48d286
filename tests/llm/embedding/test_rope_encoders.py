"""The settings of ModernBERT and nomic-embed, in the forms that their published configs have."""

import json

import numpy as np
import pytest

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.models import ignored_keys, trace
from tests.checkpoint.builders import refusal
from tests.encoders import TEXTS, save_classifier, save_embedder

NOMIC = {
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "n_inner": 96,
    "n_positions": 8192,
    "max_trained_positions": 128,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 0.01,
    "rotary_scaling_factor": 2,
    "rotary_emb_base": 500,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    **dict.fromkeys(("prenorm", "causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "use_rms_norm"), False),
}


def configure(folder, keep=None, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in keep or config} | changes))


def assert_embeds_as(oracle, folder):
    assert ignored_keys(open_checkpoint(str(folder))) == []
    expected = np.array([oracle.states(text).mean(0) for text in TEXTS])
    with stoker.LLM(folder) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected / np.linalg.norm(expected, axis=1)[:, None], atol=2e-5)
        return llm.max_model_len


def test_nomics_own_names_for_settings(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    oracle = save_embedder(tmp_path, "nomic_bert", layer_norm_eps=0.01, rope_parameters=rope)
    configure(tmp_path, ["model_type", "vocab_size"], **NOMIC)
    assert assert_embeds_as(oracle, tmp_path) == 128


@pytest.mark.parametrize(
    ("key", "value"),
    [("moe_every_n_layers", 2), ("prenorm", True), ("rotary_emb_interleaved", True), ("activation_function", "gelu")],
)
def test_nomics_variants_are_refused_by_name(tmp_path, key, value):
    save_embedder(tmp_path, "nomic_bert")
    configure(tmp_path, **{key: value})
    assert key in refusal(trace, open_checkpoint(str(tmp_path)))


def test_modernberts_older_names_for_settings(tmp_path):
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    oracle = save_embedder(tmp_path, "modernbert", **older)
    configure(tmp_path, layer_types=None, rope_parameters=None, position_embedding_type="absolute", **older)
    assert_embeds_as(oracle, tmp_path)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    "settings",
    [
        {"classifier_pooling": "mean", "hidden_activation": "silu", "classifier_activation": "silu"},
        dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True) | {"local_attention": 7},
    ],
)
def test_modernberts_options(tmp_path, settings, backend):
    oracle = save_classifier(tmp_path, "modernbert", **settings)
    with stoker.LLM(tmp_path, backend=backend) as llm:
        found = [list(each.logits.values()) for each in llm.classify(TEXTS)]
    np.testing.assert_allclose(found, [oracle.logits(text) for text in TEXTS], atol=2e-5)
