"""LFM2, 2.5 and 3: short gated convolutions in most layers, and attention in the others."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Reach, Value
from stoker.models.decoder import PRODUCT, SIGMOID, Decoder, Norms, split
from stoker.models.experts import (
    ROUTER_KEYS,
    balanced_route,
    read_experts,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings

_MLP = ("w1", "w3", "w2")
_NORMS = Norms(("operator_norm", "ffn_norm"))


def _lfm2(ops: Ops, config: Settings, root: Module, *, moe: bool) -> Program:
    decoder = Decoder(ops, config, root)
    config.require(num_heads=decoder.heads, block_norm_eps=decoder.epsilon)  # older names, which configs keep
    config.require(block_dim=decoder.width, conv_dim=decoder.width, conv_dim_out=decoder.width)
    x, angles = decoder.embed(), decoder.angles()

    def mix(x: Value, layer: Module, index: int) -> Value:
        if decoder.is_partial(
            index, "conv", "full_attn_idxs" in config and index not in config.integers("full_attn_idxs")
        ):
            return _convolution(decoder, x, layer / "conv")
        module = layer / "self_attn"
        q, k, v = ops.linears(x, *decoder.qkv(module))
        q, k = (
            decoder.norm(each, module / name, decoder.head_size)
            for each, name in ((q, "q_layernorm"), (k, "k_layernorm"))
        )
        return decoder.output(decoder.attend(*decoder.rope(q, k, angles), v), module, "out_proj")

    def feed_forward(x: Value, layer: Module, index: int) -> Value:
        if moe and index >= config.integer("num_dense_layers", least=0):
            return _mixture(decoder, x, layer / "feed_forward")
        return decoder.mlp(x, layer / "feed_forward", None if moe else _adjusted_width(config), _MLP)

    return decoder.finish(decoder.stack(x, mix, feed_forward, norms=_NORMS))


def _lfm3(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), cache(lambda kind: decoder.angles(rope_settings(config, kind)))
    reaches = {"conv": None, "full_attention": Reach(), "sliding_attention": Reach(config.integer("sliding_window"))}

    def mix(x: Value, layer: Module, index: int) -> Value:
        usual = "full_attention" if index % 4 == 2 else "sliding_attention" if index and index % 4 == 0 else "conv"
        if (reach := decoder.layer_type(index, reaches, usual)) is None:
            return _convolution(decoder, x, layer / "conv")
        module = layer / "self_attn"
        gated = (
            [(module / "g_proj").projection(decoder.heads, decoder.width)]
            if config.flag("use_attention_gate", True)
            else []
        )
        q, k, v, *gates = ops.linears(x, *decoder.qkv(module), *gated)
        own_angles = angles("sliding_attention" if reach.window else "full_attention")
        mixed = decoder.attend(*decoder.rope(*decoder.norm_heads(q, k, module), own_angles), v, reach=reach)
        return decoder.output(ops.gate(ops.stretched(gates[0], q.width), mixed, SIGMOID) if gates else mixed, module)

    norms = (
        _NORMS._replace(after=("post_operator_norm", "post_ffn_norm"))
        if config.flag("use_sandwich_norm", True)
        else _NORMS
    )
    return decoder.finish(
        decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "feed_forward", parts=_MLP), norms=norms)
    )


def _with_proportional_rope(config: Settings) -> dict[str, Any]:
    """Published configs call it `default`. So does the maker's code, whereas transformers' would turn every pair."""
    ropes = config.section("rope_parameters")
    full = ropes.section("full_attention").values
    if full.get("rope_type", "default") != "default" or "partial_rotary_factor" not in full:
        return {}
    return {"rope_parameters": {**ropes.values, "full_attention": {**full, "rope_type": "proportional"}}}


def _convolution(decoder: Decoder, x: Value, module: Module) -> Value:
    """W (C ⊙ conv(B ⊙ x))"""
    ops, width, bias = decoder.ops, decoder.width, decoder.config.flag("conv_bias", False)
    b, c, x = ops.linears(x, *split((module / "in_proj").projection(3 * width, width, bias=bias), width, width, width))
    taps = module.floats("conv.weight", width, 1, decoder.config.integer("conv_L_cache"))[:, 0].T
    mixed = ops.causal_conv(ops.gate(b, x, PRODUCT), taps, module.floats("conv.bias", width) if bias else None)
    return ops.linear(ops.gate(c, mixed, PRODUCT), (module / "out_proj").projection(width, width, bias=bias))


def _adjusted_width(config: Settings) -> int:
    inner = config.integer("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    if "block_ffn_dim_multiplier" not in config:
        return 2 * inner // 3
    step = config.integer("block_multiple_of")
    return math.ceil(int(config.number("block_ffn_dim_multiplier") * (2 * inner // 3)) / step) * step


def _mixture(decoder: Decoder, x: Value, module: Module) -> Value:
    config, count = decoder.config, decoder.config.integer("num_local_experts")
    biases = (
        module.floats("expert_bias", count) if config.flag("use_expert_bias", True) else np.zeros(count, np.float32)
    )
    routes = balanced_route(decoder, x, module / "gate", biases, epsilon=1e-6)
    experts = read_experts(
        module / "experts", count, decoder.width, config.integer("moe_intermediate_size"), parts=_MLP
    )
    return decoder.ops.experts(x, routes, experts, decoder.gating)


def _family(build: Callable[[Ops, Settings, Module], Program], defaults: dict[str, Any], *keys: str) -> Family:
    return Family(
        build,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3} | defaults,
        ("layer_types", "conv_bias", "auto_map", *keys),
        aliases={
            "norm_eps": "rms_norm_eps",
            "tie_embedding": "tie_word_embeddings",
            "block_ff_dim": "intermediate_size",
            "theta": "rope_theta",
        },
        renames={r"^model\.embedding_norm\.": "model.norm.", r"\.self_attn\.gate_proj\.": ".self_attn.g_proj."},
        fixed={"block_use_swiglu": True, "use_pos_enc": True},
    )


_OLDER_NAMES = ("num_heads", "block_norm_eps", "block_dim", "conv_dim", "conv_dim_out")
LFM2 = _family(
    partial(_lfm2, moe=False),
    shape(65536, 2560, 32, 32, 8, 128000)
    | {"intermediate_size": 12288, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0},
    "block_auto_adjust_ff_dim",
    "full_attn_idxs",
    *_OLDER_NAMES,
)
LFM2_MOE = _family(
    partial(_lfm2, moe=True),
    shape(65536, 2048, 32, 32, 8, 128000)
    | {"intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "num_experts",
    "use_expert_bias",
    *_OLDER_NAMES,
    *ROUTER_KEYS,
)
_LFM3 = _family(
    _lfm3,
    shape(128000, 2048, 24, 16, 4, 128000)
    | {
        "intermediate_size": 7680,
        "conv_L_cache": 7,
        "head_dim": 128,
        "sliding_window": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        },
    },
    "use_sandwich_norm",
    "use_attention_gate",
)
LFM3 = replace(_LFM3, corrections=_with_proportional_rope)
