"""Small models that are wide enough for K-quants, and what the tests do with them."""

import subprocess

import numpy as np
import torch

from stoker.config import Config
from stoker.tools.quantize.run import quantize_model
from tests.models.families import EXPERTS, MULTIPLIERS, SMALL
from tests.models.gguf_files import AS_IN_GGUF, with_usual_attention
from tests.support import llama_cpp
from tests.tiny import open_runner, run_alone, save_tiny

TARGETS = ["q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "nvfp4"]
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz .,"), 1100))
FAMILIES = SMALL | {"llama": {}, "granite": MULTIPLIERS, "granitemoe": MULTIPLIERS | EXPERTS}
_WIDTHS = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 256),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256),
    "num_attention_heads": 8,
    "linear_num_value_heads": 8,
    "mamba_n_heads": 8,
}


def save_wide(folder, model_type="llama", **changes):
    """With small matrices, so that rounding moves the logits only a little. Routing is to every expert, as one
    flipped choice would hide all else."""
    settings = FAMILIES[model_type] | AS_IN_GGUF.get(model_type, {})
    used = {*settings, "hidden_size", "intermediate_size", "num_attention_heads"}
    settings |= {name: width for name, width in _WIDTHS.items() if name in used}
    if counts := {"num_local_experts", "num_experts", "n_routed_experts"} & settings.keys():
        settings |= dict.fromkeys((*counts, "num_experts_per_tok"), 4)
    if "n_group" in settings:
        settings |= {"n_group": 1, "topk_group": 1}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if model_type == "phi3":
        settings["partial_rotary_factor"] = 0.375
    settings |= changes
    if "top_k_experts" in settings:
        settings["top_k_experts"] = settings["num_experts"]
    model = save_tiny(folder, model_type, **settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 0.4 if parameter.ndim > 1 else 1
    with_usual_attention(model).save_pretrained(folder)
    return model


def convert(source, to, output, **options):
    quantize_model(Config(model=str(source), threads=2), to, output, **options)
    return output


def our_logits(model, tokens, **settings):
    return run_alone(open_runner(model, kv_cache_dtype="f32", threads=1, **settings)[1], tokens)


def llama_cpp_logits(path, prompt):
    """Its tokens, and the logits after the last."""
    options = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "512", "--no-warmup", "--save-logits"]
    command = [llama_cpp("llama-debug"), "-m", path, "-p", prompt, *options, "--logits-output-dir", path.parent]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=100)
    assert done.returncode == 0, done.stderr[-2000:]
    saved = path.parent / f"llamacpp-{path.stem}"
    return np.fromfile(f"{saved}-tokens.bin", np.int32).tolist(), np.fromfile(f"{saved}.bin", np.float32)


def relative_error(ours, theirs):
    """Of logits or logprobs, whose level does not matter."""
    ours, theirs = (each - each.mean(-1, keepdims=True) for each in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
