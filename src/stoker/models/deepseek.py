"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and a balanced mixture after the first layers."""

import math

import numpy as np

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program, Projection, Reach, Value
from stoker.models.decoder import Decoder, split
from stoker.models.experts import (
    ROUTER_KEYS,
    shared_mixture,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings

_LATENT_EPSILON = 1e-6  # transformers does not give these norms the config's


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    decoder = decoder.with_heads(decoder.heads, 1, config.integer("qk_rope_head_dim"))
    x, angles = decoder.embed(), decoder.angles()

    def feed_forward(x: Value, layer: Module, index: int) -> Value:
        usual = "dense" if index < config.integer("first_k_dense_replace", least=0) else "sparse"
        if decoder.layer_type(index, {"dense": False, "sparse": True}, usual, "mlp_layer_types"):
            return shared_mixture(decoder, x, layer / "mlp")
        return decoder.mlp(x, layer / "mlp")

    x = decoder.stack(x, lambda x, layer, _: latent_attention(decoder, x, layer / "self_attn", angles), feed_forward)
    return decoder.finish(x)


def latent_attention(decoder: Decoder, x: Value, module: Module, angles: Value) -> Value:
    """The cache has one head: a latent, and a key that turns. It is never expanded to each head's keys and values.

    Instead a head's query goes through the transpose of its key matrix, and its result through its value matrix.
    """
    ops, config, heads, turning = decoder.ops, decoder.config, decoder.heads, decoder.head_size
    rank, still, bias = (
        config.integer("kv_lora_rank"),
        config.integer("qk_nope_head_dim"),
        config.flag("attention_bias", False),
    )
    compressing = split(
        (module / "kv_a_proj_with_mqa").projection(rank + turning, decoder.width, bias=bias), rank, turning
    )
    if "q_lora_rank" in config:
        down = (module / "q_a_proj").projection(config.integer("q_lora_rank"), decoder.width, bias=bias)
        latent, k, low = ops.linears(x, *compressing, down)
        low = decoder.norm(low, module / "q_a_layernorm", low.width, epsilon=_LATENT_EPSILON)
    else:
        (latent, k), low = ops.linears(x, *compressing), x
    up = (module / ("q_proj" if low is x else "q_b_proj")).projection(heads * (still + turning), low.width)
    rows = np.arange(up.weight.rows).reshape(heads, -1)
    q_still, q = ops.linears(low, up.take(rows[:, :still].ravel()), up.take(rows[:, still:].ravel()))
    q, k = (ops.rope(each, angles, turning, config.flag("rope_interleave", True)) for each in (q, k))

    to_latent, to_values = _head_matrices(module, heads, rank, still, config.integer("v_head_dim"))
    places = np.hstack(
        [np.arange(heads * rank).reshape(heads, -1), heads * rank + np.arange(q.width).reshape(heads, -1)]
    )
    q = ops.arrange(ops.head_linear(q_still, to_latent), q, order=places)
    k = ops.arrange(decoder.norm(latent, module / "kv_a_layernorm", rank, epsilon=_LATENT_EPSILON), k)
    mixed = ops.attention(q, k, k, k.width, _scale(config, still + turning), Reach())
    latents = ops.arrange(mixed, order=np.arange(mixed.width).reshape(heads, -1)[:, :rank])
    return decoder.output(ops.head_linear(latents, to_values), module)


def _scale(config: Settings, head_size: int) -> float:
    rope = rope_settings(config)
    stretched = rope.values["rope_type"] not in (None, "default") and rope.values.get("mscale_all_dim")
    magnitude = 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1)) if stretched else 1
    return magnitude**2 / math.sqrt(head_size)


def _head_matrices(
    module: Module, heads: int, rank: int, keys: int, values: int
) -> tuple[list[Projection], list[Projection]]:
    """GGUF has them ready. Otherwise they are each head's rows of `kv_b_proj`, the keys' being transposed."""
    if "k_b_proj" in module:
        return module.stack("k_b_proj", heads, rank, keys), module.stack("v_b_proj", heads, values, rank)
    fused = module.weight("kv_b_proj.weight", heads * (keys + values), rank)
    if fused.column_order is not None:
        raise ModelError(f"the tensor {fused.name} has reordered columns, which latent attention does not support")
    starts = range(0, fused.rows, keys + values)
    return (
        [Projection((module / "k_b_proj").name, fused.slice_rows(first, keys).transposed()) for first in starts],
        [Projection((module / "v_b_proj").name, fused.slice_rows(first + keys, values)) for first in starts],
    )


_DEFAULTS = {"n_shared_experts": 1, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1}
_KEYS = ("rope_interleave", "qk_head_dim", "mlp_layer_types", "auto_map", "ep_size", *ROUTER_KEYS)
DEEPSEEK_V3 = Family(
    _model,
    shape(129280, 7168, 61, 128, 128, 4096)
    | _DEFAULTS
    | {"intermediate_size": 18432, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    _KEYS,
    aliases={"num_mtp_layers": "num_nextn_predict_layers"},
    fixed={"moe_layer_freq": 1},
)
GLM4_MOE_LITE = Family(
    _model,
    shape(154880, 2048, 47, 20, 20, 202752)
    | _DEFAULTS
    | {"intermediate_size": 10240, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "first_k_dense_replace": 1}
    | {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
    _KEYS,
    fixed=DEEPSEEK_V3.fixed,
)
