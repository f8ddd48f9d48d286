"""Qwen2, which has biases on q, k and v; Qwen3, which normalises each head instead; and Qwen3 MoE."""

from functools import partial

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Reach, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import read_experts, route
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings


def _dense(ops: Ops, config: Settings, root: Module, *, normed: bool) -> Program:
    decoder = Decoder(ops, config, root, qkv_bias=not normed)
    x, angles = decoder.embed(), decoder.angles()

    def mix(x: Value, layer: Module, index: int) -> Value:
        reach = decoder.reach(index, _slides(config) and index >= config.integer("max_window_layers", least=0))
        return decoder.attention(x, layer / "self_attn", angles, reach=reach, normed=normed)

    return decoder.finish(decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "mlp")))


def _moe(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), decoder.angles()
    reach = Reach(config.integer("sliding_window") if _slides(config) else 0)
    count, inner = config.integer("num_local_experts"), config.integer("moe_intermediate_size")
    renormalised = config.flag("norm_topk_prob", False)

    def feed_forward(x: Value, layer: Module, index: int) -> Value:
        module = layer / "mlp"
        if index in config.integers("mlp_only_layers") or (index + 1) % config.integer("decoder_sparse_step", 1):
            return decoder.mlp(x, module)
        routes = route(decoder, x, module / "gate", count, "softmax_of_chosen" if renormalised else "softmax_of_all")
        return ops.experts(x, routes, read_experts(module / "experts", count, decoder.width, inner), decoder.gating)

    def mix(x: Value, layer: Module, _: int) -> Value:
        return decoder.attention(x, layer / "self_attn", angles, reach=reach, normed=True)

    return decoder.finish(decoder.stack(x, mix, feed_forward))


def _slides(config: Settings) -> bool:
    return config.flag("use_sliding_window", False) and "sliding_window" in config


_DENSE = shape(151936, 4096, 32, 32, 32, 32768) | {
    "intermediate_size": 22016,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_WINDOW = ("use_sliding_window", "max_window_layers", "layer_types")
QWEN2 = Family(partial(_dense, normed=False), _DENSE, _WINDOW)
QWEN3 = Family(partial(_dense, normed=True), _DENSE | {"head_dim": 128}, _WINDOW)
QWEN3_MOE = Family(
    _moe,
    shape(151936, 2048, 24, 32, 4, 32768)
    | {"intermediate_size": 6144, "sliding_window": 4096}
    | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    (*_WINDOW, "num_experts", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"),
)
