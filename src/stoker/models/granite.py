"""Granite: Llama with multipliers on the embeddings, attention, residuals and logits.

Granite 4 has Mamba2 in most layers, and may have experts beside its MLP.
"""

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import MLP_PARTS, Block, Decoder
from stoker.models.experts import fused_stacks, read_experts, route
from stoker.models.family import Family, shape
from stoker.models.mamba import mamba2
from stoker.models.module import Module
from stoker.models.settings import Settings

_IS_MAMBA = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}


def _dense(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    return _granite(decoder, lambda x, layer, _: decoder.mlp(x, layer / "mlp"))


def _moe(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    return _granite(decoder, lambda x, layer, _: _mixture(decoder, x, layer / "block_sparse_moe"))


def _hybrid(ops: Ops, config: Settings, root: Module) -> Program:
    size = config.integer("mamba_expand") * config.integer("hidden_size") // config.integer("mamba_n_heads")
    decoder = Decoder(ops, Settings({**config.values, "mamba_d_head": size}), root)

    def feed_forward(x: Value, layer: Module, _: int) -> Value:
        module = layer / "shared_mlp"
        parts = MLP_PARTS if "gate_proj.weight" in module else ("input_linear", "output_linear")
        shared = decoder.mlp(x, module, config.integer("shared_intermediate_size"), parts)
        has_experts = config.integer("num_local_experts", least=0)
        return ops.add(_mixture(decoder, x, layer / "block_sparse_moe"), shared) if has_experts else shared

    return _granite(decoder, feed_forward, hybrid=True)


def _mixture(decoder: Decoder, x: Value, block: Module) -> Value:
    count, inner = decoder.config.integer("num_local_experts"), decoder.config.integer("intermediate_size")
    routes = route(
        decoder, x, block / ("router" if "router.weight" in block else "router.layer"), count, "softmax_of_chosen"
    )
    if "input_linear.weight" in block:
        experts = fused_stacks(block, "input_linear.weight", "output_linear.weight", count, decoder.width, inner)
    else:
        experts = read_experts(block / "experts", count, decoder.width, inner)
    return decoder.ops.experts(x, routes, experts, decoder.gating)


def _granite(decoder: Decoder, feed_forward: Block, *, hybrid: bool = False) -> Program:
    config = decoder.config
    turns = not hybrid or config.choice("position_embedding_type", {"rope": True, "nope": False}, "nope")
    x, angles = decoder.embed(config.number("embedding_multiplier", 1.0)), decoder.angles() if turns else None

    def mix(x: Value, layer: Module, index: int) -> Value:
        if hybrid and decoder.layer_type(index, _IS_MAMBA, "mamba"):
            return mamba2(decoder, x, layer / "mamba")
        return decoder.attention(x, layer / "self_attn", angles, scale=config.number("attention_multiplier", 1.0))

    x = decoder.stack(x, mix, feed_forward, config.number("residual_multiplier", 1.0))
    return decoder.finish(x, 1 / config.number("logits_scaling", 1.0))


_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
DENSE = Family(_dense, keys=_MULTIPLIERS)
MOE = Family(_moe, keys=(*_MULTIPLIERS, "num_local_experts", "num_experts", "num_experts_per_tok"))
_HYBRID_KEYS = """
    layer_types position_embedding_type mamba_d_head mamba_chunk_size mamba_conv_bias
    mamba_proj_bias time_step_limit
"""
HYBRID = Family(
    _hybrid,
    shape(32000, 4096, 32, 32, None, 2048)
    | {"intermediate_size": 11008, "shared_intermediate_size": 1024}
    | {"num_local_experts": 8, "num_experts_per_tok": 2}
    | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2},
    (*MOE.keys, *_HYBRID_KEYS.split()),
    aliases={"layers_block_type": "layer_types"},
    fixed={"hidden_act": "silu", "normalization_function": "rmsnorm"},
)
