"""A saved model as an F32 GGUF file: our table of names and transforms, forwards, and the gguf library's writer."""

import re

import gguf
import numpy as np
import tokenizers

from stoker.checkpoint.gguf.architectures import architecture_for
from stoker.checkpoint.open import open_checkpoint
from stoker.graph.ops.experts import Experts
from stoker.models import text_model, trace
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings
from tests.models.families import EXPERTS, MULTIPLIERS, SMALL
from tests.tiny import VOCAB, save_tiny

# What llama.cpp builds in, where the small configurations differ.
AS_IN_GGUF = {
    "mistral": {"sliding_window": None},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192, "max_position_embeddings": 16384},
}
_CONFIGS = SMALL | {"llama": {}, "granite": MULTIPLIERS, "granitemoe": MULTIPLIERS | EXPERTS}
MODEL_TYPES = [model_type for model_type in _CONFIGS if model_type != "ministral" and architecture_for(model_type)]
ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def save_gguf(folder, model_type, *, edit=lambda keys, tensors: None, stored_as=None, **changes):
    """The file, and the model as transformers holds it. `edit` may change the keys and tensors first."""
    model = save_tiny(folder, model_type, **_CONFIGS[model_type] | AS_IN_GGUF.get(model_type, {}) | changes)
    checkpoint = text_model(open_checkpoint(str(folder)))
    name, architecture = architecture_for(model_type)
    name = stored_as or name
    keys, tensors = _keys(checkpoint.config, architecture), _tensors(checkpoint, architecture)
    edit(keys, tensors)

    writer = gguf.GGUFWriter(folder / "model.gguf", name)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{name}.{key}", value, kind)
    _add_tokenizer(writer)
    for tensor, values in tensors.items():
        writer.add_tensor(tensor, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf", model


def _keys(config, architecture):
    rope = rope_settings(Settings(config)).values
    config = _with_head_size(config) | {"rope_theta": rope["rope_theta"]}
    keys = {
        each.key: each.kind(config[each.name] * (config[each.times] if each.times else 1))
        for each in architecture.settings
    }
    keys["attention.value_length"] = config["head_dim"]
    keys["rope.dimension_count"] = int(config["head_dim"] * (rope["partial_rotary_factor"] or 1))
    if rope["rope_type"] != "default":
        keys |= {key: rope[name] for name, key in ROPE_KEYS.items() if name in rope}
    return keys | architecture.fixed_keys


def _with_head_size(config):
    return {**config, "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]}


def _tensors(checkpoint, architecture):
    table = {ours: (theirs, tensor) for tensor in architecture.tensors for ours, theirs in tensor.names()}
    tensors = {}
    for name, weight in checkpoint.weights.items():
        if not re.search(r"\.(experts|input_linear|output_linear)\.", name):
            theirs, tensor = table[re.sub(r"(?<=layers\.)\d+", "{}", name)]
            tensors[theirs.format(_layer(name))] = tensor.to_gguf(weight, _with_head_size(checkpoint.config)).floats()
    for op in trace(checkpoint).ops:
        for index, part in enumerate(("gate", "up", "down") if isinstance(op, Experts) else ()):
            stack = op.projections[index::3]
            name = f"blk.{_layer(stack[0].name)}.ffn_{part}_exps"
            tensors[f"{name}.weight"] = np.stack([each.weight.floats() for each in stack])
            if stack[0].bias is not None:
                tensors[f"{name}.bias"] = np.stack([each.bias for each in stack])
    return tensors


def _layer(name):
    return "".join(re.findall(r"layers\.(\d+)", name))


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
