"""Inkling 2, which stoker does not write, from its published tensors by the rules of llama.cpp's converter."""

import re

import numpy as np
import pytest

from stoker.checkpoint.open import open_checkpoint
from stoker.models import ignored_keys, text_model
from tests.checkpoint.builders import refusal
from tests.models.families import SMALL
from tests.models.gguf_files import write_model
from tests.tiny import assert_matches_transformers, save_tiny

KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "vocab_size_unpadded": "unpadded_vocab_size",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "final_logit_softcapping": "final_logit_softcapping",
    "shortconv.l_cache": "conv_kernel_size",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.sliding_window": "sliding_window_size",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "loop.start": "loop_layer_index_start",
    "loop.end": "loop_layer_index_end",
    "loop.count": "loop_num_passes",
    "loop.gate_rank": "loop_gate_rank",
}
NAMES = {
    r"^model\.|\.weight$": "",
    r"^layers": "blk",
    r"^embed_tokens": "token_embd",
    r"^embed_norm": "token_embd_norm",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"attn_res\.output_query": "output_res_query",
    r"attn_res\.mlp_queries\.(\d+)": r"blk.\1.ffn_res_query",
    r"attn_res\.attn_queries\.(\d+)": lambda found: f"blk.{int(found[1]) + 1}.attn_res_query",
    r"(.)_input_norm": r"attn_\1_inp_norm",
    r"attn\.wo_ud": "attn_output",
    r"attn\.wr_du": "attn_rel",
    r"attn\.w(.)_d.": r"attn_\1",
    r"attn\.gate_attn": "attn_gate",
    r"attn\.attn_sink": "attn_sink",
    r"attn\.(\w+)_l2_clip\.scale": r"attn_\1_clip",
    r"attn\.rel_logits_proj\.proj": "attn_rel_bias",
    r"attn\.(.)_sconv\.weight_proj": r"attn_\1_conv_proj",
    r"attn\.(.)_sconv.*": r"attn_\1_conv",
    r"controllers\.attn": "controllers.q",
    r"controllers\.(\w+)\.(\w+)_weight": r"loop_\1_ctrl_\2",
    r"mlp\.gate\.bias": "exp_probs_b.bias",
    r"mlp\.gate": "ffn_gate_inp",
    r"mlp\.experts\.w13_weight": "ffn_gate_up_exps",
    r"mlp\.experts\.w2_weight": "ffn_down_exps",
    r"mlp": "ffn",
    r"_sconv": "_post_conv",
    r"(?<!\.bias)$": ".weight",
}


def converted(name, values):
    if name.endswith("w13_weight"):
        values = np.concatenate([values[:, 0::2], values[:, 1::2]], axis=1)
    elif name.endswith("static_w"):
        values = values[::-1].T
    elif name.endswith("sconv.weight"):
        values = values[:, 0]
    elif name.endswith("proj.proj"):
        values = values.T
    for pattern, replacement in NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name, values


def save(folder, architecture, **changed_keys):
    model = save_tiny(folder, f"{architecture}_text", **SMALL[f"{architecture}_text"])
    checkpoint = text_model(open_checkpoint(str(folder)))
    config, weights = checkpoint.config, {name: each.floats() for name, each in checkpoint.weights.items()}
    keys = {key: config[name] for key, name in KEYS.items() if name in config} | {"rope.dimension_count": 0}
    slides = keys["attention.sliding_window_pattern"] = [kind == "hybrid_sliding" for kind in config["layer_types"]]
    for key, name in (("head_count", "num_attention_heads"), ("head_count_kv", "num_key_value_heads")):
        keys[f"attention.{key}"] = [config["swa_" * each + name] for each in slides]
    q, kv = (weights.pop(f"model.middle_cycle_cross_pass_{name}", []) for name in ("queries", "kv_queries"))
    tensors = dict(map(converted, weights, weights.values()))
    for i in range(0, len(q), 2):
        tensors[f"blk.{keys['loop.start'] + i // 2}.loop_msg_query.weight"] = np.stack(
            [q[i], kv[i], kv[i + 1], q[i + 1]]
        )
    return write_model(folder / "model.gguf", architecture, keys | changed_keys, tensors), model


@pytest.mark.parametrize("architecture", [pytest.param("inkling2", marks=pytest.mark.slow), "inkling2_loop"])
def test_matches_the_model_that_was_converted(tmp_path, architecture):
    path, model = save(tmp_path, architecture)
    assert ignored_keys(open_checkpoint(str(path))) == []
    assert_matches_transformers(path, model)


def test_a_loop_that_its_tensors_deny_is_refused(tmp_path):
    path, _ = save(tmp_path, "inkling2_loop", **{"loop.end": 7})
    assert "inkling2_loop.loop.start and loop.end must bound" in refusal(open_checkpoint, str(path))
