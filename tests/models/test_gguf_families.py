import subprocess

import numpy as np
import pytest
import torch

from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.open import open_checkpoint
from stoker.models import ignored_keys, trace
from tests.checkpoint.builders import refusal
from tests.models.gguf_files import MODEL_TYPES, VARIANTS, llama_cpp_cases, save_gguf, slow_if
from tests.support import llama_cpp
from tests.tiny import VOCAB, assert_matches_transformers, open_runner, oracle_logprobs, run_alone


def with_scales(keys, tensors):
    """As the converter writes NVFP4: a scale for each matrix or expert, and one for its activations."""
    rng = np.random.default_rng(0)
    for name, values in list(tensors.items()):
        module = name.removesuffix(".weight")
        if module.endswith(("_exps", "up_shexp", "attn_q", "attn_qkv", "ssm_out")):
            scales = rng.uniform(0.5, 2, len(values) if values.ndim == 3 else 1).astype(np.float32)
            tensors[name] = values / scales.reshape(-1, *[1] * (values.ndim - 1))
            tensors[f"{module}.scale"] = tensors[f"{module}.input_scale"] = scales


def with_fused_experts(keys, tensors):
    for layer in range(keys["block_count"]):
        halves = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)


def with_draft_layer(keys, tensors):
    width = keys["embedding_length"]
    keys |= {"block_count": 5, "nextn_predict_layers": 1}
    tensors |= {name.replace("blk.3", "blk.4"): values for name, values in tensors.items() if "blk.3" in name}
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((width, 2 * width), np.float32)
    tensors |= {f"blk.4.nextn.{name}.weight": np.ones(width, np.float32) for name in ("enorm", "hnorm")}


def with_fused_qkv(keys, tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def with_lists(keys, tensors):
    """As Granite 4's files have them."""
    for key in ("attention.head_count_kv", "feed_forward_length"):
        keys[key] = [keys[key]] * keys["block_count"]


def with_layer_flags(keys, tensors):
    key, period = "attention.recurrent_layers", keys.pop("full_attention_interval", None)
    if period is None:
        period = keys[key := "attention.sliding_window_pattern"]
    keys[key] = [bool((layer + 1) % period) for layer in range(keys["block_count"])]


def with_whole_kv_b(keys, tensors):
    """As DeepSeek's first files have it."""
    for name in [name for name in tensors if ".attn_k_b." in name]:
        heads = np.concatenate([tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("k_b", "v_b"))], axis=1)
        tensors[name.replace("k_b", "kv_b")] = heads.reshape(-1, heads.shape[2])
    keys |= {key: keys.pop(f"{key}_mla") for key in ("attention.key_length", "attention.value_length")}
    keys["attention.head_count_kv"] = keys["attention.head_count"]


def with_whole_qkvz(keys, tensors):
    """As Qwen3-Next's first files have it, by key head."""
    for name in [name for name in tensors if ".attn_gate." in name]:
        parts = [*np.split(tensors.pop(name.replace("gate", "qkv")), [64, 128]), tensors.pop(name)]
        by_head = np.concatenate([part.reshape(2, -1, 96) for part in parts], axis=1)
        tensors[name.replace("attn_gate", "ssm_in")] = by_head.reshape(-1, 96)


def with_merged_pairs(keys, tensors):
    """As Flash-Next's newer files have them."""
    pairs = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    pairs |= {f"hc_{block}_down_inject": (f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")}
    for merged, (first, second) in pairs.items():
        for name in [name for name in tensors if f".{first}." in name]:
            halves = [tensors.pop(name), tensors.pop(name.replace(first, second))]
            tensors[name.replace(first, merged)] = np.concatenate(halves)


def with_unread_keys_and_values(keys, tensors):
    """As Gemma 4's published files have them, in the layers that share."""
    shared = {name: values for name, values in tensors.items() if name.startswith(("blk.2.attn_k", "blk.2.attn_v"))}
    tensors |= {name.replace("blk.2", "blk.5"): -values for name, values in shared.items()}
    keys["attention.head_count_kv"] = 2


def with_half_precision_gelu(model):
    """llama.cpp looks GELU up in a table of halves."""
    for module in model.modules():
        if hasattr(module, "act_fn"):
            module.act_fn.forward = lambda x: (
                torch.nn.functional.gelu(x.half().float(), approximate="tanh").half().float()
            )
    return model


CASES = {model_type: (model_type, {}) for model_type in MODEL_TYPES} | {
    edit.__name__: ("qwen3_5_moe_text", {"edit": edit}) for edit in (with_scales, with_fused_experts, with_draft_layer)
}
CASES |= VARIANTS


@pytest.mark.parametrize("case", slow_if(CASES, VARIANTS))
def test_matches_the_model_that_was_converted(tmp_path, case):
    model_type, options = CASES[case]
    path, model = save_gguf(tmp_path, model_type, **options)
    assert ignored_keys(open_checkpoint(str(path))) == []
    assert trace(open_gguf(path, "outline", headers_only=True)).logits.width == VOCAB
    assert_matches_transformers(path, model)


@pytest.mark.parametrize(
    ("model_type", "edit"),
    [
        *((model_type, with_fused_qkv) for model_type in ("llama", "qwen2", "gpt_oss", "qwen3_5_text")),
        ("granite", with_lists),
        ("gemma3_text", with_layer_flags),
        ("qwen3_5_text", with_layer_flags),
        pytest.param("deepseek_v3", with_whole_kv_b, marks=pytest.mark.slow),
        pytest.param("qwen3_next", with_whole_qkvz, marks=pytest.mark.slow),
        pytest.param("qwen4_exp_text", with_merged_pairs, marks=pytest.mark.slow),
        pytest.param("gemma4_text", with_unread_keys_and_values, marks=pytest.mark.slow),
    ],
)
def test_other_ways_to_store_a_model(tmp_path, model_type, edit):
    assert_matches_transformers(*save_gguf(tmp_path, model_type, edit=edit))


@pytest.mark.slow
@pytest.mark.parametrize("case", llama_cpp_cases(CASES))
def test_llama_cpp_reads_the_file_as_we_do(tmp_path, case):
    program, (model_type, options) = llama_cpp("llama-debug"), CASES[case]
    if model_type == "gpt_oss":  # llama.cpp rounds the ends of YaRN's ramp, which this model was not trained with
        options = {"rope_parameters": {"rope_type": "default", "rope_theta": 150000.0}}
    path, model = save_gguf(tmp_path, model_type, **options)
    length = 8300 if model_type == "llama4_text" else 200
    prompt = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz .,"), length))
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "8448", "-b", "8448", "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run([program, "-m", path, "-p", prompt, *exact, *saving], check=True, capture_output=True, timeout=200)
    tokens = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32).tolist()
    theirs = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    assert len(tokens) == length

    ours = run_alone(open_runner(path, kv_cache_dtype="f32", threads=1)[1], tokens)[-1]
    if model_type.startswith("gemma4"):  # that rounding alone moves these by up to 2e-3, so transformers stands between
        np.testing.assert_allclose(torch.tensor(ours).log_softmax(-1), oracle_logprobs(model, tokens)[-1], atol=1e-4)
        ours = oracle_logprobs(with_half_precision_gelu(model), tokens)[-1]
    ours, theirs = (torch.tensor(logits).log_softmax(-1).numpy() for logits in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "keys", "tensors", "message"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, {}, "sets gemma3.final_logit_softcapping"),
        ("llama4_text", {"attention.sliding_window": 0}, {}, "sets llama4.attention.sliding_window"),
        ("qwen3_5_text", {"ssm.inner_size": 100}, {}, "qwen35.ssm.inner_size is 100, not a multiple of 6"),
        ("qwen3_5_text", {}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "blk.0.ssm_a must hold negative numbers"),
        ("qwen3_5_text", {}, {"blk.0.ssm_out.weight": np.ones((96, 64), np.float32)}, "has shape [96, 64], unfit"),
        ("granite", {"attention.head_count_kv": [2, 0]}, {}, "head_count_kv differs from layer to layer"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.scale": np.ones(3, np.float32)}, "has shape [3], not [8]"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 6}, {}, "must end with a full layer"),
        ("lfm2", {"attention.sliding_window": 30}, {}, "sets lfm2.attention.sliding_window"),
        ("lfm2", {"attention.head_count_kv": [0, 2, 3]}, {}, "head_count_kv differs from layer to layer"),
        ("lfm2", {"block_count": 2**30, "attention.head_count_kv": 2}, {}, "block_count must give from 1 to"),
        ("glm4_moe_lite", {"expert_gating_func": 1}, {}, "sets deepseek2.expert_gating_func"),
        ("glm4_moe_lite", {"expert_gating_func": 0}, {}, "its router is DeepSeek V2's"),
        ("muse_glimmer_text", {}, {"blk.1.attn_q_norm.weight": np.ones(32, np.float32)}, "must all hold one number"),
    ],
)
def test_refusals(tmp_path, model_type, keys, tensors, message):
    path, _ = save_gguf(tmp_path, model_type, edit=lambda *file: (file[0].update(keys), file[1].update(tensors)))
    assert message in refusal(open_checkpoint, str(path))


def test_deepseek_v3_has_its_groups_where_its_file_is_older_than_the_key(tmp_path):
    def groups(count):
        def edit(keys, _):
            keys |= {"embedding_length": 7168, "expert_count": count}
            del keys["expert_group_count"], keys["expert_group_used_count"]

        config = open_checkpoint(str(save_gguf(tmp_path, "deepseek_v3", edit=edit)[0])).config
        return config["n_group"], config["topk_group"]

    assert (groups(256), groups(384)) == ((8, 4), (1, 1))  # the second is Kimi K2


@pytest.mark.parametrize(("width", "model_type"), [(3840, "gemma4_unified_text"), (5376, "gemma4_text")])
def test_gemma_4s_12b_is_known_by_its_width(tmp_path, width, model_type):
    def edit(keys, _):
        keys["embedding_length"] = width
        del keys["stoker.unified"]

    assert (
        open_checkpoint(str(save_gguf(tmp_path, "gemma4_unified_text", edit=edit)[0])).config["model_type"]
        == model_type
    )
