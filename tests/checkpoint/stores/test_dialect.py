"""Files as Ollama's converter writes them open as llama.cpp's do."""

import gguf
import numpy as np
import pytest

from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.builders import TOKENS, floats, refusal, write_gguf
from tests.models.gguf_files import VARIANTS, save_gguf, slow_if
from tests.tiny import assert_matches_transformers


def rename(entries, old, new):
    for name in [name for name in entries if old in name]:
        entries[name.replace(old, new)] = entries.pop(name)


def with_tower(keys, tensors):
    keys |= {"vision.block_count": 1, "image_token_id": 5}
    tensors |= {name: floats(4, 4) for name in ("v.blk.0.attn_q.weight", "mm.0.weight")}


def qwen35(keys, tensors):
    period, heads = keys.pop("full_attention_interval"), keys["attention.head_count_kv"]
    keys["attention.head_count_kv"] = [0 if (layer + 1) % period else heads for layer in range(keys["block_count"])]
    keys |= {"rope.dimension_sections": [11, 11, 10], "mrope_sections": [11, 11, 10], "rope.mrope_interleaved": True}
    keys |= {"ssm.v_head_reordered": True, "norm_top_k_prob": True}
    rename(tensors, "ssm_dt.bias", "ssm_dt")
    tensors["mtp.fc.weight"] = floats(4, 4)


def gemma3(keys, tensors):
    keys["rope.local.freq_base"] = keys.pop("rope.freq_base_swa")
    keys["rope.global.freq_base"] = keys.pop("rope.freq_base")
    keys["final_logit_softcapping"] = 30.0
    del keys["attention.layer_norm_rms_epsilon"]


def mistral3(keys, tensors):
    keys["rope.scaling_beta"] = keys.pop("attention.temperature_scale")
    rename(keys, "yarn_log_multiplier", "mscale_all_dim")
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0}


def llama4(keys, tensors):
    keys |= {"use_qk_norm": True, "attention.chunk_size": 8192}


def gpt_oss(keys, tensors):
    del keys["expert_feed_forward_length"], keys["rope.scaling.type"]
    for old, new in (("attn_output", "attn_out"), ("post_attention_norm", "ffn_norm"), ("sinks.weight", "sinks")):
        rename(tensors, old, new)


def gemma4(keys, tensors):
    rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")


def lfm2(keys, tensors):
    keys["feed_forward_length"] *= 3
    rename(tensors, "token_embd_norm", "output_norm")


def nemotron(keys, tensors):
    del keys["moe_latent_size"], keys["rope.scaling.finetuned"]
    rename(tensors, "latent_down", "latent_in")
    rename(tensors, "latent_up", "latent_out")
    for name, rows in tensors.items():
        if name.startswith(("blk.2.attn_q", "blk.2.attn_k")):  # as in transformers
            tensors[name] = rows.reshape(-1, 16, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def glm_lite(keys, tensors):
    for key in ("attention.key_length", "attention.value_length"):
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    keys["attention.head_count_kv"] = keys["attention.head_count"]
    del keys["expert_group_count"], keys["expert_group_used_count"]


def qwen3next(keys, tensors):
    keys["attention.head_count_kv"] = [0, 0, 0, keys["attention.head_count_kv"]]
    keys["norm_top_k_prob"] = True
    rename(tensors, "ssm_dt.bias", "ssm_dt")


DIALECTS = {"qwen3_5_text": qwen35, "qwen3_5_moe_text": qwen35, "gemma3_text": gemma3, "ministral3": mistral3}
DIALECTS |= {"llama4_text": llama4, "gpt_oss": gpt_oss}


LATER = {
    "gemma4_text": gemma4,
    "lfm2": lfm2,
    "nemotron_h": nemotron,
    "glm4_moe_lite": glm_lite,
    "qwen3_next": qwen3next,
}
DIALECTS |= LATER
NAMES = {"gpt_oss": "gptoss", "nemotron_h": "nemotron_h_omni", "glm4_moe_lite": "glm4moelite"}
CHANGES = dict(VARIANTS[name] for name in ("gemma4_moe", "nemotron_latent"))


@pytest.mark.parametrize("model_type", slow_if(DIALECTS, LATER))
def test_matches_the_model_that_was_converted(tmp_path, model_type):
    def edit(keys, tensors):
        with_tower(keys, tensors)
        DIALECTS[model_type](keys, tensors)

    changes = CHANGES.get(model_type, {})
    path, model = save_gguf(tmp_path, model_type, edit=edit, stored_as=NAMES.get(model_type), **changes)
    checkpoint = open_checkpoint(str(path))
    assert (checkpoint.ignored_keys, checkpoint.projector) == ((), path)
    assert_matches_transformers(path, model)


@pytest.mark.parametrize(("context", "factor"), [(131072, 8), (32768, None)])
def test_the_larger_gemmas_get_their_rope_scaling(tmp_path, context, factor):
    settings = {"context_length": context, "attention.sliding_window": 16, "mm.tokens_per_image": 256}
    config = open_checkpoint(str(write_gguf(tmp_path / "m", architecture="gemma3", settings=settings))).config
    assert ((config["rope_scaling"] or {}).get("factor"), config["rope_theta"]) == (factor, 1e6)


def test_llama_3_gets_its_pre_tokenizer_and_every_listed_stop(tmp_path):
    keys = {"tokenizer.ggml.pre": "default", "tokenizer.ggml.eos_token_ids": [1, 3]}
    keys["tokenizer.ggml.tokens"] = ["<|start_header_id|>", *TOKENS[1:]]
    tokenizer = open_checkpoint(str(write_gguf(tmp_path / "m", keys=keys))).load_tokenizer()
    assert tokenizer.encode("abc", add_special_tokens=False) == [TOKENS.index("abc")]  # no merge makes it
    assert 3 in tokenizer.stop_ids


@pytest.mark.slow
@pytest.mark.parametrize("edit", [nemotron, lambda *_: None])
def test_nemotrons_queries_have_the_order_that_an_adapter_expects(tmp_path, edit):
    path, model = save_gguf(tmp_path, "nemotron_h", edit=edit, **CHANGES["nemotron_h"])
    queries = open_checkpoint(str(path)).weights["model.layers.2.mixer.q_proj.weight"]
    np.testing.assert_array_equal(queries.floats(), model.model.layers[2].mixer.q_proj.weight.detach())


def test_what_would_run_wrongly_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a", architecture="qwen35", settings={"ssm.v_head_reordered": False})
    assert "v_head_reordered" in refusal(open_checkpoint, str(path))
    fused = {"blk.0.ffn_gate_up_exps.weight": (np.zeros((2, 4, 17), np.uint8), gguf.GGMLQuantizationType.MXFP4)}
    path = write_gguf(tmp_path / "b", architecture="gptoss", tensors=fused)
    assert "pull the model again" in refusal(open_checkpoint, str(path))
