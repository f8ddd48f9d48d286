"""Rope's frequencies, and the ways of stretching them for a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.models.settings import Settings

_MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Rotary:
    frequencies: Floats
    scale: float = 1.0


def rope_settings(config: Settings, layer_type: str = "full_attention") -> Settings:
    """One section, from either the older top-level keys and `rope_scaling`, or `rope_parameters`."""
    section = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if layer_type in section:
        section = section.section(layer_type)
    inherited = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "rope_frequency_divisors")
    section = section.with_defaults(
        rope_type=section.values.get("type"), **{name: config.values.get(name) for name in inherited}
    )
    if section.values["rope_type"] != "longrope":
        return section
    own = {
        name: config.values[name] for name in ("original_max_position_embeddings", "max_model_len") if name in config
    }
    return Settings({**section.values, **own})


def rotary(rope: Settings, head_size: int) -> Rotary:
    proportional = rope.values.get("rope_type") == "proportional"  # which pairs values across the whole head
    size = head_size if proportional else int(head_size * rope.number("partial_rotary_factor", 1.0))
    if size % 2 or not 0 < size <= head_size <= _MAX_HEAD_SIZE:
        raise ModelError(f"rope cannot turn {size} values of a head of {head_size}; heads can be {_MAX_HEAD_SIZE} wide")
    powers = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    wavelengths = np.asarray(rope.number("rope_theta", 10000.0) ** powers.astype(np.float64), np.float32)
    frequencies: Floats = np.reciprocal(wavelengths)
    frequencies /= np.array(rope.numbers("rope_frequency_divisors", size // 2, [1.0] * (size // 2)), np.float32)
    return rope.choice("rope_type", _SCALINGS, "default")(rope, frequencies)


def context_length(config: Settings) -> int:
    """YaRN is switched on by editing a config, which often leaves max_position_embeddings as it was."""
    rope, length = rope_settings(config), config.integer("max_position_embeddings")
    if rope.values["rope_type"] == "yarn" and "factor" in rope:
        return max(length, int(rope.number("factor") * rope.integer("original_max_position_embeddings", length)))
    if rope.values["rope_type"] == "longrope" and _is_short(rope):
        return rope.integer("original_max_position_embeddings")
    return length


def _blend(frequencies: Floats, factor: float, stretched_share: np.ndarray) -> Floats:
    share = stretched_share.clip(0, 1).astype(np.float32)
    return np.asarray(frequencies / factor * share + frequencies * (1 - share), np.float32)


def _llama3(rope: Settings, frequencies: Floats) -> Rotary:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * math.pi)
    share = (high - turns) / (high - low) if high != low else turns < low
    return Rotary(_blend(frequencies, rope.number("factor"), share))


def _yarn(rope: Settings, frequencies: Floats) -> Rotary:
    longest = rope.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", longest)
    factor, pairs = rope.number("factor", longest / original), len(frequencies)
    if (theta := rope.number("rope_theta", 10000.0)) <= 1:
        raise ModelError("YaRN needs a rope_theta over 1")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * 2 * math.pi)) / math.log(theta)

    def magnitude(name: str | None = None) -> float:
        return 0.1 * (rope.number(name) if name else 1) * math.log(max(factor, 1)) + 1

    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    paired = rope.values.get("mscale") and rope.values.get("mscale_all_dim")
    scale = rope.number(
        "attention_factor", magnitude("mscale") / magnitude("mscale_all_dim") if paired else magnitude()
    )
    return Rotary(_blend(frequencies, factor, (np.arange(pairs) - low) / (high - low or 0.001)), scale)


def _proportional(rope: Settings, frequencies: Floats) -> Rotary:
    """Only the fastest pairs turn."""
    turning = np.arange(len(frequencies)) < int(rope.number("partial_rotary_factor", 1.0) * len(frequencies))
    return Rotary(np.asarray(frequencies * turning / np.float32(rope.number("factor", 1.0)), np.float32))


def _is_short(rope: Settings) -> bool:
    longest = rope.integer("max_model_len", rope.integer("max_position_embeddings"))
    return longest <= rope.integer("original_max_position_embeddings")


def _longrope(rope: Settings, frequencies: Floats) -> Rotary:
    """transformers changes factors in mid-sequence, which would spoil the cache. One list serves, as in vLLM."""
    original = rope.integer("original_max_position_embeddings", least=2)
    factor = rope.number("factor", rope.integer("max_position_embeddings") / original)
    divisors = rope.numbers("short_factor" if _is_short(rope) else "long_factor", len(frequencies))
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    return Rotary(np.asarray(frequencies / np.array(divisors, np.float32), np.float32), scale)


_SCALINGS: dict[str, Callable[[Settings, Floats], Rotary]] = {
    "default": lambda _, frequencies: Rotary(frequencies),
    "linear": lambda rope, frequencies: Rotary(frequencies / np.float32(rope.number("factor"))),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
