"""A model in the terms of its GGUF architecture: the keys of its shape and rope, and its tensors."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.gguf.architectures import architecture_for
from stoker.checkpoint.gguf.config import LONGROPE_DIVISORS, ROPE_DIVISORS, YARN_SETTINGS
from stoker.checkpoint.gguf.encoders import encoder_for
from stoker.checkpoint.gguf.families.blocks import STILL
from stoker.checkpoint.gguf.schema import Architecture
from stoker.checkpoint.weight import Floats, Weight
from stoker.errors import ModelError
from stoker.graph.ops.attention import Attention
from stoker.graph.ops.experts import Experts
from stoker.graph.program import Program
from stoker.models import trace
from stoker.models.rope import rope_settings, rotary
from stoker.models.settings import Settings
from stoker.tools.quantize.container import Keys
from stoker.tools.quantize.families import ADDITIONS, Additions, Source
from stoker.tools.quantize.tensors import Part, Tensors, gguf_tensors

log = logging.getLogger("stoker")
# Where Hugging Face's default is not llama.cpp's.
_DEFAULTS = {"rms_norm_eps": 1e-6, "attention_multiplier": 1.0, "norm_topk_prob": True}


class Description(NamedTuple):
    """`keys` lack the `prefix`."""

    prefix: str
    keys: Keys
    tensors: Tensors


def _architecture(checkpoint: Checkpoint, program: Program) -> tuple[str, Architecture]:
    kind, has_experts = checkpoint.config["model_type"], any(isinstance(op, Experts) for op in program.body)
    if found := architecture_for(kind, has_experts=has_experts) if program.causal else encoder_for(kind):
        return found
    raise ModelError(f"stoker writes no GGUF architecture for {kind}; serve it with --quant instead")


def cut_as_stored(checkpoint: Checkpoint, program: Program) -> tuple[Checkpoint, Program]:
    """A text model with those matrices apart that GGUF stores apart, so that each gets its own type."""
    parts, fused = {}, set()
    for tensor in _architecture(checkpoint, program)[1].tensors:
        for index in range(len(program.layers())):
            module = tensor.name.format(index)
            if tensor.cut and (
                whole := checkpoint.weights.get(name := f"{module.rpartition('.')[0]}.{tensor.cut.fused}.weight")
            ):
                part = whole.take_rows(tensor.cut.rows(checkpoint.config, whole.rows))
                parts[f"{module}.weight"] = replace(part, name=f"{module}.weight")
                fused.add(name)
    if not parts:
        return checkpoint, program
    kept = {name: weight for name, weight in checkpoint.weights.items() if name not in fused}
    checkpoint = replace(checkpoint, weights=kept | parts)
    return checkpoint, trace(checkpoint)


def describe(checkpoint: Checkpoint, program: Program) -> Description:
    """Of a text model that is cut as stored."""
    config, (prefix, architecture) = Settings(checkpoint.config), _architecture(checkpoint, program)
    own = ADDITIONS[prefix](Source(config, checkpoint.weights, program)) if prefix in ADDITIONS else Additions()
    context = _context(program, prefix, architecture) if program.causal else config.integer("max_position_embeddings")
    values = _settings(config, architecture, {"max_position_embeddings": context, **own.settings})
    rope, head_size = rope_settings(config), values["head_dim"]
    keys: Keys = {each.key: values[each.name] for each in architecture.settings}
    keys |= {each.key: values[each.name] * values[each.times] for each in architecture.settings if each.times}
    keys |= {
        key: np.array(each, np.int32) if isinstance(each, list) else each
        for key, each in architecture.fixed_keys.items()
    }
    keys |= {"attention.value_length": head_size} | _rope_keys(prefix, rope, head_size) | own.keys
    tensors = gguf_tensors(program, checkpoint.weights, architecture, values)
    for name, floats in {**own.tensors, **_rope_divisors(rope, head_size)}.items():
        tensors[name] = [Part(name, Weight.from_floats(name, floats), slice(None))]
    return Description(
        own.architecture or prefix, {key: each for key, each in keys.items() if each is not None}, tensors
    )


def _context(program: Program, prefix: str, architecture: Architecture) -> int:
    """Where GGUF cannot state a sliding window, the model is still the same within it."""
    if any(setting.name == "sliding_window" for setting in architecture.settings):
        return program.context
    windows = [op.reach.window for op in program.body if isinstance(op, Attention) and not op.reach.chunked]
    context = min([program.context, *filter(None, windows)])
    if context < program.context:
        log.warning("GGUF's %s has no sliding window, so the context is cut to the window, %d tokens.", prefix, context)
    return context


def _settings(config: Settings, architecture: Architecture, known: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each of the architecture's settings, wherever the config keeps it."""
    given: dict[str, Any] = _DEFAULTS | {name: value for name, value in config.values.items() if name in config}
    given["rope_theta"] = rope_settings(config).number("rope_theta", 10000.0)
    if "rope_theta" in (local := config.section("rope_parameters").section("sliding_attention")):
        given["rope_local_base_freq"] = local.number("rope_theta")
    if kinds := config.values.get("layer_types"):
        period = [*kinds, "full_attention"].index("full_attention") + 1
        given |= {"full_attention_interval": period, "sliding_window_pattern": period}
    given |= known
    values: dict[str, Any] = {}
    for setting in architecture.settings:
        source = Settings(given).with_defaults(**{setting.name: setting.default and setting.default(values)})
        if setting.may_be_zero:
            values[setting.name] = setting.kind(given.get(setting.name, 0))
        else:
            values[setting.name] = source.integer(setting.name) if setting.kind is int else source.number(setting.name)
    return values


def _rope_divisors(rope: Settings, head_size: int) -> dict[str, Floats]:
    """Some scalings have no keys: each frequency's divisor is stored."""
    kind = rope.values["rope_type"]
    if kind == "longrope":
        return {tensor: np.array(rope.values[name], np.float32) for name, tensor in LONGROPE_DIVISORS.items()}
    if kind not in ("llama3", "proportional"):
        stored = rope.values["rope_frequency_divisors"]
        return {ROPE_DIVISORS: np.array(stored, np.float32)} if stored else {}
    scaled = rotary(rope, head_size).frequencies
    unscaled = {"rope_type": None, "rope_frequency_divisors": None, "partial_rotary_factor": None}
    plain = rotary(Settings({**rope.values, **unscaled}), 2 * len(scaled)).frequencies
    return {ROPE_DIVISORS: np.divide(plain, scaled, out=np.full_like(plain, STILL), where=scaled > 0)}


def _rope_keys(prefix: str, rope: Settings, head_size: int) -> Keys:
    kind, turning = rope.values["rope_type"], rotary(rope, head_size)
    keys: Keys = {"rope.dimension_count": 2 * len(turning.frequencies)}
    longest = rope.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", longest)
    if rope.values.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = rope.number("llama_4_scaling_beta")
        keys["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        keys |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": turning.scale}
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
