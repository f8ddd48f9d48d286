"""Qwen3.5 and 3.6, dense and MoE: Gated DeltaNet, with gated attention in every fourth layer."""

from functools import partial

import numpy as np

from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Value
from stoker.models.decoder import Decoder
from stoker.models.delta_net import delta_net
from stoker.models.experts import read_experts, route
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings

_SIGMOID = Gating("sigmoid")


def _model(ops: Ops, config: Settings, root: Module, *, moe: bool) -> Program:
    if moe:
        config.refuse("mlp_only_layers")
    config.choice("output_gate_type", dict.fromkeys(("swish", "silu")), "swish")
    decoder = Decoder(ops, config, root, norm_offset=1.0)
    x, angles = decoder.embed(), decoder.angles(axis=partial(_axis, rope_settings(config).integers("mrope_section")))

    def mix(x: Value, layer: Module, index: int) -> Value:
        if decoder.is_partial(index, "linear_attention", bool((index + 1) % config.integer("full_attention_interval"))):
            return delta_net(decoder, x, layer / "linear_attn")
        return _gated_attention(decoder, x, layer / "self_attn", angles)

    feed_forward = partial(_moe, decoder) if moe else decoder.mlp
    return decoder.finish(decoder.stack(x, mix, lambda x, layer, _: feed_forward(x, layer / "mlp")))


def _axis(sections: list[int], frequency: int) -> int:
    """Time, height and width take turns, each for its section. Text has the same position along all three."""
    turn, axis = divmod(frequency, 3)
    return axis if turn < (sections if len(sections) >= 3 else (11, 11, 10))[axis] else 0


def _gated_attention(decoder: Decoder, x: Value, module: Module, angles: Value) -> Value:
    """Each head has its queries, then its gates, in q_proj."""
    ops, size = decoder.ops, decoder.head_size
    fused, *kv = decoder.qkv(module, query_heads=2 * decoder.heads)
    queries, gates = np.arange(fused.weight.rows).reshape(-1, 2, size).swapaxes(0, 1).reshape(2, -1)
    q, gate, k, v = ops.linears(x, fused.take(queries), fused.take(gates), *kv)
    q, k = (ops.rope(each, angles, size) for each in decoder.norm_heads(q, k, module))
    return decoder.output(ops.gate(gate, decoder.attend(q, k, v), _SIGMOID), module)


def _moe(decoder: Decoder, x: Value, module: Module) -> Value:
    ops, config, count = decoder.ops, decoder.config, decoder.config.integer("num_local_experts")
    routes = route(decoder, x, module / "gate", count, "softmax_of_chosen")
    experts = read_experts(module / "experts", count, decoder.width, config.integer("moe_intermediate_size"))
    routed = ops.experts(x, routes, experts, decoder.gating)
    shared = decoder.mlp(x, module / "shared_expert", config.integer("shared_expert_intermediate_size"))
    share = ops.linear(x, (module / "shared_expert_gate").projection(1, decoder.width, sensitive=True))
    return ops.add(routed, ops.gate(share, shared, _SIGMOID))


_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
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
    (*_KEYS, "num_experts"),
)
