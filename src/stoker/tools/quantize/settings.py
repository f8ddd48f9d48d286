"""A model's settings as GGUF keys."""

from typing import Any

import numpy as np

from stoker.checkpoint.gguf.config import YARN_SETTINGS
from stoker.checkpoint.gguf.schema import Architecture
from stoker.checkpoint.weight import Floats
from stoker.models.rope import rope_settings, rotary
from stoker.models.settings import Settings
from stoker.tools.quantize.container import Keys

# Where Hugging Face's default is not llama.cpp's.
_DEFAULTS = {"rms_norm_eps": 1e-6, "attention_multiplier": 1.0}


def resolved_settings(config: Settings, architecture: Architecture, context: int) -> dict[str, Any]:
    """A value for each of the architecture's settings, wherever the config keeps it."""
    given: dict[str, Any] = _DEFAULTS | {name: value for name, value in config.values.items() if name in config}
    given |= {"max_position_embeddings": context, "rope_theta": rope_settings(config).number("rope_theta", 10000.0)}
    if "rope_theta" in (local := config.section("rope_parameters").section("sliding_attention")):
        given["rope_local_base_freq"] = local.number("rope_theta")
    if kinds := config.values.get("layer_types"):
        period = [*kinds, "full_attention"].index("full_attention") + 1
        given |= {"full_attention_interval": period, "sliding_window_pattern": period}
    values: dict[str, Any] = {}
    for setting in architecture.settings:
        source = Settings(given).with_defaults(**{setting.name: setting.default and setting.default(values)})
        values[setting.name] = source.integer(setting.name) if setting.kind is int else source.number(setting.name)
    return values


def architecture_keys(prefix: str, architecture: Architecture, config: Settings, values: dict[str, Any]) -> Keys:
    keys: Keys = {each.key: values[each.name] * values.get(each.times or "", 1) for each in architecture.settings}
    keys["attention.value_length"] = values["head_dim"]
    keys |= {key: np.array(value, np.int32) for key, value in architecture.fixed_keys.items()}
    keys |= _rope_keys(prefix, rope_settings(config), values["head_dim"])
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def rope_divisors(config: Settings, head_size: int) -> Floats | None:
    """Llama 3's scaling has no keys: each frequency's divisor is stored."""
    rope = rope_settings(config)
    if rope.values["rope_type"] != "llama3":
        return (
            np.array(rope.values["rope_frequency_divisors"], np.float32) if "rope_frequency_divisors" in rope else None
        )
    plain = Settings({**rope.values, "rope_type": None, "rope_frequency_divisors": None})
    return rotary(plain, head_size).frequencies / rotary(rope, head_size).frequencies


def _rope_keys(prefix: str, rope: Settings, head_size: int) -> Keys:
    kind, turning = rope.values["rope_type"], rotary(rope, head_size)
    keys: Keys = {"rope.dimension_count": 2 * len(turning.frequencies)}
    longest = rope.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", longest)
    if rope.values.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = rope.number("llama_4_scaling_beta")
        keys["rope.scaling.original_context_length"] = original
    if kind not in ("linear", "yarn"):
        return keys
    scaling: Keys = {"type": kind, "factor": rope.number("factor", longest / original)}
    if kind == "yarn":
        scaling["original_context_length"] = original
        # llama.cpp reads the multiplier for this architecture only. What is left of the scale goes in attn_factor.
        names = ("beta_fast", "beta_slow", *(["mscale_all_dim"] if prefix == "mistral3" else []))
        stated = {name: rope.number(name) for name in names if rope.values.get(name)}
        scaling |= {key: stated[name] for key, name in YARN_SETTINGS.items() if name in stated}
        unsaid = {"attention_factor": None, "mscale": 1.0, "mscale_all_dim": stated.get("mscale_all_dim")}
        if (multiplier := turning.scale / rotary(Settings({**rope.values, **unsaid}), head_size).scale) != 1:
            scaling["attn_factor"] = multiplier
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}
