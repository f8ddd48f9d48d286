"""Llama 4: rope within chunks, every fourth layer over everything without rope, and a shared expert."""

import numpy as np

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Reach, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import read_experts, route
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), decoder.angles()
    x = decoder.stack(
        x,
        lambda x, layer, index: _attention(decoder, x, layer / "self_attn", index, angles),
        lambda x, layer, index: _feed_forward(decoder, x, layer / "feed_forward", index),
    )
    return decoder.finish(x)


def _attention(decoder: Decoder, x: Value, module: Module, index: int, angles: Value) -> Value:
    ops, config, size = decoder.ops, decoder.config, decoder.head_size
    turns = bool((index + 1) % config.integer("no_rope_layer_interval"))
    if config.values.get("no_rope_layers"):  # despite its name, 1 is a layer with rope
        turns = bool(config.items("no_rope_layers", decoder.layers)[index].integer("no_rope_layers", least=0))
    q, k, v = ops.linears(x, *decoder.qkv(module))
    if turns:
        q, k = (ops.rope(each, angles, size, interleaved=True) for each in (q, k))
        if config.flag("use_qk_norm", True):
            q, k = (ops.rms_norm(each, np.ones(size, np.float32), decoder.epsilon) for each in (q, k))
    elif config.values["attn_temperature_tuning"]:  # the first configs have 4 for true
        q = ops.scale_by_position(q, config.number("attn_scale"), config.integer("floor_scale"), 1)
    chunked = decoder.is_partial(index, "chunked_attention", turns and "attention_chunk_size" in config)
    reach = Reach(config.integer("attention_chunk_size"), chunked=True) if chunked else Reach()
    return decoder.output(decoder.attend(q, k, v, reach=reach), module)


def _feed_forward(decoder: Decoder, x: Value, module: Module, index: int) -> Value:
    ops, config = decoder.ops, decoder.config
    if "moe_layers" in config:
        sparse = index in config.integers("moe_layers")
    else:
        sparse = (index + 1) % config.integer("interleave_moe_layer_step") == 0
    if not sparse:
        return decoder.mlp(x, module, config.integer("intermediate_size_mlp"))
    count, inner = config.integer("num_local_experts"), config.integer("intermediate_size")
    routes = route(decoder, x, module / "router", count, "sigmoid")
    experts = read_experts(module / "experts", count, decoder.width, inner, transposed=True)
    routed = ops.experts(x, routes, experts, decoder.gating, weigh_inputs=True)
    return ops.add(decoder.mlp(x, module / "shared_expert"), routed)


LLAMA4 = Family(
    _model,
    shape(202048, 5120, 48, 40, 8, 131072)
    | {
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "attn_scale": 0.1,
        "floor_scale": 8192,
    },
    ("layer_types", "moe_layers", "no_rope_layers", "use_qk_norm"),
)
