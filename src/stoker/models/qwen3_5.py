"""Qwen3-Next, and Qwen3.5 to 3.8, dense and MoE: Gated DeltaNet, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import SIGMOID, Decoder
from stoker.models.delta_net import delta_net
from stoker.models.experts import read_experts, route
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module, *, moe: bool) -> Program:
    if moe:
        config.refuse("mlp_only_layers", "use_sliding_window")
        config.require(decoder_sparse_step=1)
    config.choice("output_gate_type", dict.fromkeys(("swish", "silu")), "swish")
    decoder = Decoder(ops, config, root, norm_offset=1.0)
    x, angles = decoder.embed(), image_angles(decoder)

    def mix(x: Value, layer: Module, index: int) -> Value:
        if decoder.is_partial(index, "linear_attention", bool((index + 1) % config.integer("full_attention_interval"))):
            return delta_net(decoder, x, layer / "linear_attn")
        return gated_attention(decoder, x, layer / "self_attn", angles, decoder.attend)

    feed_forward = partial(mixture, decoder) if moe else decoder.mlp
    return decoder.finish(decoder.stack(x, mix, lambda x, layer, _: feed_forward(x, layer / "mlp")))


def image_angles(decoder: Decoder) -> Value:
    return decoder.angles(axis=partial(_axis, rope_settings(decoder.config).integers("mrope_section")))


def _axis(sections: list[int], frequency: int) -> int:
    """Time, height and width take turns, each for its section. Text has the same position along all three."""
    turn, axis = divmod(frequency, 3)
    return axis if turn < (sections if len(sections) >= 3 else (11, 11, 10))[axis] else 0


def gated_attention(
    decoder: Decoder, x: Value, module: Module, angles: Value, attend: Callable[[Value, Value, Value], Value]
) -> Value:
    """Each head has its queries, then its gates, in q_proj."""
    ops, size = decoder.ops, decoder.head_size
    fused, *kv = decoder.qkv(module, query_heads=2 * decoder.heads)
    queries, gates = np.arange(fused.weight.rows).reshape(-1, 2, size).swapaxes(0, 1).reshape(2, -1)
    q, gate, k, v = ops.linears(x, fused.take(queries), fused.take(gates), *kv)
    q, k = decoder.rope(*decoder.norm_heads(q, k, module), angles)
    return decoder.output(ops.gate(gate, attend(q, k, v), SIGMOID), module)


def mixture(decoder: Decoder, x: Value, module: Module) -> Value:
    ops, config, count = decoder.ops, decoder.config, decoder.config.integer("num_local_experts")
    renormalised = config.flag("norm_topk_prob", True)
    routes = route(decoder, x, module / "gate", count, "softmax_of_chosen" if renormalised else "softmax_of_all")
    experts = read_experts(module / "experts", count, decoder.width, config.integer("moe_intermediate_size"))
    routed = ops.experts(x, routes, experts, decoder.gating)
    shared = decoder.mlp(x, module / "shared_expert", config.integer("shared_expert_intermediate_size"))
    share = ops.linear(x, (module / "shared_expert_gate").projection(1, decoder.width, sensitive=True))
    return ops.add(routed, ops.gate(share, shared, SIGMOID))


HYBRID_DEFAULTS = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DEFAULTS = HYBRID_DEFAULTS | {"partial_rotary_factor": 0.25}
_KEYS = ("layer_types", "mlp_only_layers", "output_gate_type")
DENSE = Family(
    partial(_model, moe=False), shape(248320, 4096, 32, 16, 4, 32768) | _DEFAULTS | {"intermediate_size": 12288}, _KEYS
)
MOE = Family(
    partial(_model, moe=True),
    shape(248320, 2048, 40, 16, 2, 32768)
    | _DEFAULTS
    | {"num_local_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    (*_KEYS, "num_experts", "norm_topk_prob", "decoder_sparse_step", "use_sliding_window"),
)
NEXT = replace(
    MOE,
    defaults={
        **MOE.defaults,
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
    },
)
