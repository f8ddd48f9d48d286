"""Whole checkpoints, against transformers holding the decoded weights."""

import json

import numpy as np
import pytest
import torch

from tests.checkpoint.quantized.schemes import SCHEMES, decode_mxfp4_stack, random_bytes, save, under
from tests.tiny import open_runner, oracle_logprobs, random_tokens, run_alone, save_tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}


def logprob_errors(folder, model):
    tokens = random_tokens(40)
    logits = run_alone(open_runner(folder, kv_cache_dtype="f32")[1], tokens, chunk_size=19)
    return np.abs(torch.from_numpy(logits).log_softmax(-1).numpy() - oracle_logprobs(model, tokens))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def save_in_scheme(folder, scheme):
    model = save_tiny(folder, "qwen3", **SHAPE)
    tensors = model.state_dict()
    for module, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            parts, values = scheme.module(*layer.weight.shape)
            tensors.pop(f"{module}.weight").copy_(values)
            tensors |= under(module, parts)
    save(folder, tensors, scheme.settings, config_of(folder))
    return model


@pytest.mark.parametrize("name", SCHEMES)
def test_a_model_in_each_scheme(tmp_path, name):
    scheme = SCHEMES[name]
    errors = logprob_errors(tmp_path, save_in_scheme(tmp_path, scheme))
    if scheme.format.startswith(("F8", "BF16")):
        assert errors.max() < 1e-4
    else:  # int8 activations; a weight that is read wrongly gives about 1
        assert errors.mean() < 0.04


def test_gpt_oss(tmp_path):
    model = save_tiny(tmp_path, "gpt_oss", num_local_experts=4, num_experts_per_tok=4, sliding_window=16)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors[name].shape
        blocks = random_bytes(experts, rows, columns // 32, 16)
        scales = 121 + random_bytes(experts, rows, columns // 32) % 3
        tensors.pop(name).copy_(decode_mxfp4_stack(blocks, scales).transpose(1, 2))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save(tmp_path, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, config_of(tmp_path))
    assert logprob_errors(tmp_path, model).mean() < 0.04
