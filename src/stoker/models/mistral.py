"""Mistral, Ministral and Mixtral: Llama with an optional sliding window, and in Mixtral with experts."""

from functools import partial

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import read_experts, route
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module, *, moe: bool = False) -> Program:
    decoder = Decoder(ops, config, root)
    x, angles, rope = decoder.embed(), decoder.angles(), rope_settings(config)

    def mix(x: Value, layer: Module, index: int) -> Value:
        module = layer / "self_attn"
        q, k, v = ops.linears(x, *decoder.qkv(module))
        q, k = (ops.rope(each, angles, decoder.head_size) for each in (q, k))
        if rope.values.get("llama_4_scaling_beta"):
            period = rope.integer("original_max_position_embeddings")
            q = ops.scale_by_position(q, rope.number("llama_4_scaling_beta"), period, 0)
        return decoder.output(decoder.attend(q, k, v, reach=decoder.reach(index, "sliding_window" in config)), module)

    def feed_forward(x: Value, layer: Module, _: int) -> Value:
        return _experts(decoder, x, layer) if moe else decoder.mlp(x, layer / "mlp")

    return decoder.finish(decoder.stack(x, mix, feed_forward))


def _experts(decoder: Decoder, x: Value, layer: Module) -> Value:
    module = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
    count, inner = decoder.config.integer("num_local_experts"), decoder.config.integer("intermediate_size")
    routes = route(decoder, x, module / "gate", count, "softmax_of_chosen")
    experts = read_experts(module / "experts", count, decoder.width, inner, parts=("w1", "w3", "w2"))
    return decoder.ops.experts(x, routes, experts, decoder.gating)


_DEFAULTS = shape(32000, 4096, 32, 32, 8, 131072) | {"intermediate_size": 14336}
_WINDOW = ("sliding_window", "layer_types")
MISTRAL = Family(_model, _DEFAULTS | {"sliding_window": 4096}, _WINDOW)
MIXTRAL = Family(
    partial(_model, moe=True),
    _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    (*_WINDOW, "num_experts"),
)
MINISTRAL3 = Family(
    _model,
    _DEFAULTS
    | shape(131072, 4096, 34, 32, 8, 262144)
    | {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    _WINDOW,
)
