"""Nemotron-H, 3 and 3.5: each layer is one block, of Mamba2, attention without rope, experts or an MLP."""

from collections.abc import Callable
from typing import Any

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import (
    ROUTER_KEYS,
    balanced_route,
    ungated_experts,
)
from stoker.models.family import Family, shape
from stoker.models.mamba import mamba2
from stoker.models.module import Module
from stoker.models.settings import Settings

_SQUARING = Gating("relu")  # of a value that gates itself
_PATTERN = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    config.require(norm_eps=config.values["rms_norm_eps"])
    config.refuse("sliding_window")
    kinds = _layer_types(config)
    own = {
        "num_hidden_layers": len(kinds),
        "layers_block_type": kinds,
        "mamba_proj_bias": config.flag("use_bias", False),
    }
    decoder = Decoder(ops, Settings({**config.values, **own}), root)
    x = decoder.embed()
    for index in range(decoder.layers):
        layer, block = root / "model.layers" / index, decoder.layer_type(index, _BLOCKS, "", "layers_block_type")
        if not x.wanted and all(kind in ("moe", "mlp") for kind in kinds[index:]):
            x = ops.wanted(x)
        x = ops.add(x, block(decoder, decoder.norm(x, layer / "norm"), layer / "mixer"))
        ops.end_layer(x)
    return decoder.finish(decoder.narrow(x, decoder.layers - 1))


def _layer_types(config: Settings) -> list[Any]:
    """Published configs have a letter for each layer, and transformers saves a list."""
    kinds = config.values.get("layers_block_type") or config.values.get("hybrid_override_pattern") or "ME*-"
    if not isinstance(kinds, list | str):
        raise ModelError("the config's layers_block_type must be a list, or its hybrid_override_pattern a string")
    return kinds if isinstance(kinds, list) else [_PATTERN.get(letter, letter) for letter in kinds]


def _attention(decoder: Decoder, x: Value, module: Module) -> Value:
    return decoder.attention(x, module, None)


def _mlp(decoder: Decoder, x: Value, module: Module, setting: str = "intermediate_size") -> Value:
    ops, inner, bias = decoder.ops, decoder.config.integer(setting), decoder.config.flag("mlp_bias", False)
    up = ops.linear(x, (module / "up_proj").projection(inner, decoder.width, bias=bias))
    return ops.linear(ops.gate(up, up, _SQUARING), (module / "down_proj").projection(decoder.width, inner, bias=bias))


def _mixture(decoder: Decoder, x: Value, module: Module) -> Value:
    """With `moe_latent_size`, the routed experts work in a narrower space."""
    ops, config, width = decoder.ops, decoder.config, decoder.width
    count, narrow = config.integer("n_routed_experts"), config.integer("moe_latent_size", width)
    routes = balanced_route(decoder, x, module / "gate", module.floats("gate.e_score_correction_bias", count))
    experts = ungated_experts(module / "experts", count, narrow, config.integer("moe_intermediate_size"))
    if "moe_latent_size" in config:
        bias = config.flag("mlp_bias", False)
        latent = ops.linear(x, (module / "fc1_latent_proj").projection(narrow, width, bias=bias))
        latent = ops.experts(latent, routes, experts, _SQUARING)
        routed = ops.linear(latent, (module / "fc2_latent_proj").projection(width, narrow, bias=bias))
    else:
        routed = ops.experts(x, routes, experts, _SQUARING)
    return ops.add(routed, _mlp(decoder, x, module / "shared_experts", "moe_shared_expert_intermediate_size"))


_BLOCKS: dict[str, Callable[[Decoder, Value, Module], Value]] = {
    "linear_attention": mamba2,
    "mamba": mamba2,
    "full_attention": _attention,
    "attention": _attention,
    "moe": _mixture,
    "mlp": _mlp,
}
_KEYS = """
    layers_block_type hybrid_override_pattern sliding_window use_bias norm_eps auto_map time_step_rank
    mamba_proj_bias mamba_conv_bias moe_latent_size time_step_limit expand chunk_size use_mamba_kernels
    mamba_ssm_cache_dtype moe_shared_expert_overlap num_logits_to_keep residual_in_fp32
"""
NEMOTRON_H = Family(
    _model,
    shape(131072, 4096, 4, 32, 8, 4096)
    | {"head_dim": 128, "intermediate_size": 21504, "rms_norm_eps": 1e-5}
    | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_conv": 4}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
    (*_KEYS.split(), *ROUTER_KEYS),
    aliases={
        "layer_norm_epsilon": "rms_norm_eps",
        "attention_head_dim": "head_dim",
        "mamba_num_heads": "mamba_n_heads",
        "mamba_head_dim": "mamba_d_head",
        "n_groups": "mamba_n_groups",
        "ssm_state_size": "mamba_d_state",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    },
    renames={r"^model\.embeddings?\.": "model.embed_tokens.", r"^model\.norm_f\.": "model.norm."},
    fixed={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "n_shared_experts": 1},
)
