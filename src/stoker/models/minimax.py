"""MiniMax-M2: experts in every layer, and norms that span all the heads of the queries or keys."""

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import (
    ROUTER_KEYS,
    balanced_route,
    read_experts,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    config.refuse("sliding_window", "attn_window_size")
    if set(config.integers("attn_type_list")) - {1}:
        raise ModelError("the config's attn_type_list must be 1, for full attention, in every layer")
    if "rotary_dim" in config:
        config = config.with_defaults(partial_rotary_factor=config.integer("rotary_dim") / config.integer("head_dim"))
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), decoder.angles()
    count, inner = config.integer("num_local_experts"), config.integer("intermediate_size")

    def mix(x: Value, layer: Module, _: int) -> Value:
        module = layer / "self_attn"
        q, k, v = ops.linears(x, *decoder.qkv(module))
        q, k = decoder.norm(q, module / "q_norm", q.width), decoder.norm(k, module / "k_norm", k.width)
        return decoder.output(decoder.attend(*decoder.rope(q, k, angles), v), module)

    def feed_forward(x: Value, layer: Module, _: int) -> Value:
        module = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
        routes = balanced_route(decoder, x, module / "gate", module.floats("e_score_correction_bias", count))
        experts = read_experts(module / "experts", count, decoder.width, inner, parts=("w1", "w3", "w2"))
        return ops.experts(x, routes, experts, decoder.gating)

    return decoder.finish(decoder.stack(x, mix, feed_forward))


_KEYS = ("rotary_dim", "num_experts", "sliding_window", "attn_window_size", "attn_type_list", "auto_map")
_OF_ABSENT_BLOCKS = ("mlp_intermediate_size", "shared_moe_mode", "layernorm_linear_attention_beta")
MINIMAX_M2 = Family(
    _model,
    shape(200064, 3072, 62, 48, 8, 196608)
    | {
        "intermediate_size": 1536,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    (*_KEYS, *_OF_ABSENT_BLOCKS, *ROUTER_KEYS),
    fixed={"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "shared_intermediate_size": 0}
    | {"layernorm_full_attention_beta": 1, "layernorm_mlp_beta": 1},
)
