"""GGUF files that hold only a drafter with an architecture of its own: Gemma 4's assistants, and DFlash."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker.checkpoint.gguf.config import ROPE_DIVISORS, rope_scaling
from stoker.checkpoint.gguf.families.blocks import attention, decoder, ends, head_norms, layer, mlp, sandwich_norms
from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.schema import Architecture, Tensor
from stoker.checkpoint.weight import Weight

_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
}
_BLOCKS = (*attention(), *head_norms(), *mlp())
_ASSISTANT = (
    *ends(),
    *sandwich_norms(),
    *_BLOCKS,
    layer("layer_scalar", "layer_output_scale.weight", whole=True),
    *(Tensor(name, f"nextn.{name}") for name in ("pre_projection", "post_projection")),
)
_DFLASH = (*decoder(), *_BLOCKS, Tensor("hidden_norm", "enc.output_norm"))


def drafter_config(
    metadata: Metadata, prefix: str, stored: Mapping[str, Weight]
) -> tuple[Architecture, dict[str, Any]]:
    config: dict[str, Any] = {name: metadata.require(f"{prefix}.{key}", int) for name, key in _SIZES.items()}
    config["rms_norm_eps"] = metadata.require(f"{prefix}.attention.layer_norm_rms_epsilon", float)
    config["rope_theta"] = metadata.require(f"{prefix}.rope.freq_base", float)
    if window := metadata.get(f"{prefix}.attention.sliding_window", int):
        slides = metadata.numbers(f"{prefix}.attention.sliding_window_pattern", config["num_hidden_layers"])
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        config["sliding_window"] = window
    architecture, own = DRAFTER_ARCHITECTURES[prefix]
    return architecture, config | {"model_type": architecture.model_type} | own(metadata, prefix, config, stored)


def _assistant(
    metadata: Metadata, prefix: str, config: Mapping[str, Any], stored: Mapping[str, Weight]
) -> dict[str, Any]:
    if missing := {"token_embd.weight", ROPE_DIVISORS} - stored.keys():
        raise metadata.file.error(f"lacks tensor {min(missing)}")
    sliding = {"rope_theta": metadata.get_or(f"{prefix}.rope.freq_base_swa", 10000.0)}
    turning = float((stored[ROPE_DIVISORS].floats() == 1).mean())  # the others' divisors stop them
    full = {"rope_type": "proportional", "partial_rotary_factor": turning}
    return {
        "vocab_size": stored["token_embd.weight"].rows,
        "num_key_value_heads": 1,  # the keys are its target's
        "global_head_dim": config["head_dim"],
        "head_dim": metadata.require(f"{prefix}.attention.key_length_swa", int),
        "rope_parameters": {"sliding_attention": sliding, "full_attention": full},
    }


def _dflash(metadata: Metadata, prefix: str, config: Mapping[str, Any], stored: Mapping[str, Weight]) -> dict[str, Any]:
    """GGUF counts the embedding as layer 0."""
    taps = metadata.numbers(key := f"{prefix}.target_layers", metadata.require(key, Array).count)
    return {
        "num_key_value_heads": metadata.require(f"{prefix}.attention.head_count_kv", int),
        "attention_bias": "blk.0.attn_q.bias" in stored,
        "rope_scaling": rope_scaling(metadata, f"{prefix}.rope", metadata.get_or(f"{prefix}.context_length", 1)),
        "target_layer_ids": [int(each) - 1 for each in taps],
        "block_size": metadata.get_or(f"{prefix}.block_size", 16),
        "mask_token_id": metadata.require("tokenizer.ggml.mask_token_id", int),
        "is_causal": metadata.get_or(f"{prefix}.attention.causal", False),
    }


_Own = Callable[[Metadata, str, Mapping[str, Any], Mapping[str, Weight]], dict[str, Any]]
DRAFTER_ARCHITECTURES: dict[str, tuple[Architecture, _Own]] = {
    "gemma4-assistant": (Architecture("gemma4_assistant", (), _ASSISTANT), _assistant),
    "dflash": (Architecture("dflash", (), _DFLASH), _dflash),
}
