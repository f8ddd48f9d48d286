"""A saved model as an F32 GGUF file: our keys and tensors, which a test may edit, and the gguf library's writer."""

import gguf
import numpy as np
import pytest
import tokenizers

from stoker.checkpoint.gguf.architectures import architecture_for
from stoker.checkpoint.gguf.families.delta_net import NGRAM_HASH
from stoker.checkpoint.open import open_checkpoint
from stoker.models import text_model, trace
from stoker.tools.quantize.architecture import cut_as_stored, describe
from stoker.tools.quantize.tensors import is_stack
from tests.models.families import EXPERTS, GEMMA4_MOE, MULTIPLIERS, SMALL
from tests.tiny import VOCAB, save_tiny

# What llama.cpp builds in, where the small configurations differ.
AS_IN_GGUF = {
    "mistral": {"sliding_window": None},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192, "max_position_embeddings": 16384},
    "nemotron_h": {"hybrid_override_pattern": "ME*EME"},
}
_CONFIGS = SMALL | {"llama": {}, "granite": MULTIPLIERS, "granitemoe": MULTIPLIERS | EXPERTS}
MODEL_TYPES = [model_type for model_type in _CONFIGS if model_type != "ministral" and architecture_for(model_type)]
_DENSE_GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0}
# Other shapes of a family, which GGUF stores in other ways.
VARIANTS = {
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "granite4_hybrid_dense": ("granitemoehybrid", _DENSE_GRANITE),
    "granite4_dense": (
        "granitemoehybrid",
        _DENSE_GRANITE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_dense": ("nemotron_h", {"hybrid_override_pattern": "M-*-M-"}),
    "nemotron_latent": ("nemotron_h", {"moe_latent_size": 64}),
    "latent_with_whole_queries": ("glm4_moe_lite", {"q_lora_rank": None}),
}
# llama.cpp's build b9222, and the gguf package, are older than these.
NEWER = {"lfm3": "lfm3", "qwen4_exp_text": "qwen4exp", "muse_glimmer_text": "muse-glimmer"}


def llama_cpp_cases(cases):
    return [case for case, (model_type, _) in cases.items() if model_type not in NEWER]


def slow_if(cases, slow):
    return [pytest.param(case, marks=[pytest.mark.slow] * (case in slow)) for case in cases]


def with_usual_attention(model):
    """Gemma 4 keeps attention's scale in its key norms. Without it, attention amplifies every rounding."""
    for name, weight in model.named_parameters():
        if model.config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.data *= len(weight) ** -0.5
    return model


def save_gguf(folder, model_type, *, edit=lambda keys, tensors: None, stored_as=None, model=None, **changes):
    """The file, and the model as transformers holds it. `edit` may change the keys and tensors first."""
    model = model or save_tiny(folder, model_type, **_CONFIGS[model_type] | AS_IN_GGUF.get(model_type, {}) | changes)
    with_usual_attention(model).save_pretrained(folder)
    checkpoint = open_checkpoint(str(folder))
    name, keys, parts = describe(*cut_as_stored(text_model(checkpoint), trace(checkpoint)))
    keys = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    tensors = {tensor: np.stack([part.weight.floats() for part in each]) for tensor, each in parts.items()}
    tensors = {tensor: values if is_stack(tensor) else values[0] for tensor, values in tensors.items()}
    name = stored_as or name
    edit(keys, tensors)
    return write_model(folder / "model.gguf", name, keys, tensors), model


def write_model(path, name, keys, tensors):
    writer = gguf.GGUFWriter(path, name)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        items = gguf.GGUFValueType.UINT64 if key in NGRAM_HASH.values() else None
        writer.add_key_value(f"{name}.{key}", value, kind, items)
    _add_tokenizer(writer)
    for tensor, values in tensors.items():
        writer.add_tensor(tensor, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "ÿÿ"]
    padding = VOCAB - len(tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{i}]" for i in range(padding)])
    writer.add_token_types([1] * 256 + [3, 3, 1] + [5] * padding)
    writer.add_token_merges(["ÿ ÿ"])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
