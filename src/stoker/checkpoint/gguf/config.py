"""GGUF metadata as a config.json."""

import math
from typing import Any

from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.schema import Architecture, ModelFile, Setting
from stoker.checkpoint.weight import Weight

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE_DIVISORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
DRAFT_LAYERS = "mtp_num_hidden_layers"
_SECTIONS = "rope.dimension_sections"  # how many frequencies turn with an image's time, rows and columns

YARN_SETTINGS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}

# Each has a flag for every layer.
_LAYER_TYPES = {
    "attention.sliding_window_pattern": "sliding_attention",
    "attention.recurrent_layers": "linear_attention",
}


def translate_config(
    metadata: Metadata, prefix: str, architecture: Architecture, stored: dict[str, Weight]
) -> dict[str, Any]:
    """`stored` holds the tensors under their GGUF names. It loses those that become settings."""
    config, file = _settings(metadata, prefix, architecture), ModelFile(metadata, prefix, stored)
    if "token_embd.weight" not in stored:
        raise metadata.file.error("lacks tensor token_embd.weight")
    config["vocab_size"] = stored["token_embd.weight"].rows
    config["tie_word_embeddings"] = "output.weight" not in stored
    for tensor in architecture.tensors:
        if tensor.bias_flag:
            config[tensor.bias_flag] = file.has(tensor.names()[-1][1])
    config["attention_bias"] = config.get("attention_bias", False) or file.has("blk.{}.attn_qkv.bias")
    for name in ("bos_token_id", "eos_token_id"):
        config[name] = metadata.get(f"tokenizer.ggml.{name}", int)
    rotated = _positive(metadata, f"{prefix}.rope.dimension_count", int) or config["head_dim"]
    if rotated > config["head_dim"]:
        raise metadata.file.error(f"{prefix}.rope.dimension_count is {rotated}, but a head has {config['head_dim']}")
    config["partial_rotary_factor"] = rotated / config["head_dim"]
    config["rope_parameters"] = {}  # or the family's usual scaling would stand in for none
    if any(name in stored for name in LONGROPE_DIVISORS.values()):
        config |= _longrope(file, int(rotated) // 2)
    else:
        config["rope_scaling"] = rope_scaling(metadata, f"{prefix}.rope", config["max_position_embeddings"])
    if config["model_type"] == "gpt_oss" and config["rope_scaling"]:
        config["rope_scaling"].setdefault("truncate", False)  # as it was trained, which few files say
    if strength := _positive(metadata, f"{prefix}.attention.temperature_scale"):
        period = _positive(metadata, f"{prefix}.rope.scaling.original_context_length", int)
        config["rope_scaling"] = (config["rope_scaling"] or {}) | {
            "llama_4_scaling_beta": strength,
            "original_max_position_embeddings": period or config["max_position_embeddings"],
        }
    if _SECTIONS in architecture.fixed_keys and (array := metadata.get(f"{prefix}.{_SECTIONS}", Array)):
        sections = metadata.numbers(f"{prefix}.{_SECTIONS}", array.count).tolist()
        (config["rope_scaling"] or config["rope_parameters"])["mrope_section"] = sections
    if ROPE_DIVISORS in stored:
        config["rope_frequency_divisors"] = _take_divisors(file, ROPE_DIVISORS, int(rotated) // 2)
    architecture.complete(file, config)
    return config


def _settings(metadata: Metadata, prefix: str, architecture: Architecture) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": architecture.model_type}
    for setting in architecture.settings:
        key = f"{prefix}.{setting.key}"
        given = metadata
        if isinstance(metadata.values.get(key), Array) and "num_hidden_layers" in config:
            if setting.key in _LAYER_TYPES:
                continue
            given = Metadata(metadata.file, {key: _same_in_every_layer(metadata, key, setting, config)})
        value = _positive(given, key, setting.kind)
        if not value and setting.default:
            value = setting.kind() if setting.may_be_zero and key in given.values else setting.default(config)
        if value is None or not (value or setting.may_be_zero):
            raise metadata.file.error(f"lacks a value for {key}")
        if setting.times and value % config[setting.times]:
            raise metadata.file.error(f"{key} is {value}, not a multiple of {config[setting.times]}")
        config[setting.name] = value // config[setting.times] if setting.times else value
    blocks = config["num_hidden_layers"]
    if drafts := _positive(metadata, f"{prefix}.nextn_predict_layers", int):  # counted among the blocks
        config |= {DRAFT_LAYERS: drafts, "num_hidden_layers": blocks - drafts}
    for key, kind in _LAYER_TYPES.items():
        if isinstance(metadata.values.get(f"{prefix}.{key}"), Array):
            flags = metadata.numbers(f"{prefix}.{key}", blocks)[: config["num_hidden_layers"]]
            config["layer_types"] = [kind if flag else "full_attention" for flag in flags]
    return config | dict(architecture.implied(config))


def _same_in_every_layer(metadata: Metadata, key: str, setting: Setting, config: dict[str, Any]) -> object:
    listed = metadata.numbers(key, config["num_hidden_layers"]).tolist()
    first, *others = [value for value in listed if value or not setting.in_some_layers] or [0]
    if any(value != first for value in others):
        raise metadata.file.error(f"{key} differs from layer to layer, which is not supported")
    return first


def _positive(metadata: Metadata, key: str, kind: type[int] | type[float] | type[bool] = float) -> float | None:
    """None for zero too, which llama.cpp takes as unset."""
    value: float | None = metadata.get(key, kind)
    if value and not 0 < value < (2**31 if kind is int else math.inf):
        raise metadata.file.error(f"{key} has an impossible value, {value}")
    return value or None


def rope_scaling(metadata: Metadata, rope: str, context: int) -> dict[str, Any] | None:
    kind = metadata.get_or(f"{rope}.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise metadata.file.error(f"has unsupported rope scaling {kind}; supported: none, linear, yarn")
    factor = _positive(metadata, f"{rope}.scaling.factor") or _positive(metadata, f"{rope}.scale_linear")
    if kind == "none" or factor is None:
        return None
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor}
    return scaling | _yarn(metadata, f"{rope}.scaling", factor, context) if kind == "yarn" else scaling


def _yarn(metadata: Metadata, prefix: str, factor: float, context: int) -> dict[str, Any]:
    extrapolation = metadata.get_or(f"{prefix}.yarn_ext_factor", 1.0)
    if extrapolation >= 0 and extrapolation != 1:
        raise metadata.file.error(f"{prefix}.yarn_ext_factor is {extrapolation}; only 1 is supported")
    original = _positive(metadata, f"{prefix}.original_context_length", int) or context
    yarn: dict[str, Any] = {"original_max_position_embeddings": original}
    yarn |= {name: value for key, name in YARN_SETTINGS.items() if (value := _positive(metadata, f"{prefix}.{key}"))}
    if (truncate := metadata.get(f"{prefix}.yarn_truncate", bool)) is not None:
        yarn["truncate"] = truncate
    if "mscale_all_dim" in yarn:
        yarn["mscale"] = 1.0
    # This key multiplies YaRN's own scale, where Hugging Face's attention_factor replaces it.
    if multiplier := _positive(metadata, f"{prefix}.attn_factor"):
        growth = 0.1 * math.log(max(factor, 1))
        own_scale = (1 + growth) / (1 + growth * yarn.get("mscale_all_dim", 0))
        yarn["attention_factor"] = multiplier * yarn.get("attention_factor", own_scale)
    return yarn


def _longrope(file: ModelFile, pairs: int) -> dict[str, Any]:
    scaling = {name: _take_divisors(file, tensor, pairs) for name, tensor in LONGROPE_DIVISORS.items()}
    scale = _positive(file.metadata, f"{file.prefix}.rope.scaling.attn_factor") or 1.0
    return {
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length"),
        "rope_scaling": {"rope_type": "longrope", "attention_factor": scale, **scaling},
    }


def _take_divisors(file: ModelFile, name: str, count: int) -> list[float]:
    weight = file.tensors.pop(name, None)
    divisors: list[float] = weight.floats().tolist() if weight and weight.shape == (count,) else []
    if not divisors or not all(0 < divisor < math.inf for divisor in divisors):
        raise file.metadata.file.error(f"tensor {name} must hold {count} positive numbers")
    return divisors
