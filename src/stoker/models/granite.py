"""Granite and Granite MoE: Llama with multipliers on the embeddings, attention, residuals and logits."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import Block, Decoder
from stoker.models.experts import fused_stacks, read_experts, route
from stoker.models.family import Family
from stoker.models.module import Module
from stoker.models.settings import Settings


def _dense(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    return _granite(decoder, lambda x, layer, _: decoder.mlp(x, layer / "mlp"))


def _moe(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    count, inner = config.integer("num_local_experts"), config.integer("intermediate_size")

    def feed_forward(x: Value, layer: Module, _: int) -> Value:
        block = layer / "block_sparse_moe"
        routes = route(decoder, x, block / "router.layer", count, "softmax_of_chosen")
        if "experts.gate_proj" in block:
            experts = read_experts(block / "experts", count, decoder.width, inner)
        else:
            experts = fused_stacks(block, "input_linear.weight", "output_linear.weight", count, decoder.width, inner)
        return ops.experts(x, routes, experts, decoder.gating)

    return _granite(decoder, feed_forward)


def _granite(decoder: Decoder, feed_forward: Block) -> Program:
    config = decoder.config
    x, angles = decoder.embed(config.number("embedding_multiplier", 1.0)), decoder.angles()
    scale = config.number("attention_multiplier", 1.0)
    x = decoder.stack(
        x,
        lambda x, layer, _: decoder.attention(x, layer / "self_attn", angles, scale=scale),
        feed_forward,
        config.number("residual_multiplier", 1.0),
    )
    return decoder.finish(x, 1 / config.number("logits_scaling", 1.0))


_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
DENSE = Family(_dense, keys=_MULTIPLIERS)
MOE = Family(_moe, keys=(*_MULTIPLIERS, "num_local_experts", "num_experts", "num_experts_per_tok"))
