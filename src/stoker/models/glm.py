"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek's mixture after the first layers."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import (
    ROUTER_KEYS,
    shared_mixture,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root, qkv_bias=config.flag("attention_bias", False))
    x, angles, normed = decoder.embed(), decoder.angles(), config.flag("use_qk_norm", False)

    def feed_forward(x: Value, layer: Module, index: int) -> Value:
        dense = index < config.integer("first_k_dense_replace", least=0)
        return decoder.mlp(x, layer / "mlp") if dense else shared_mixture(decoder, x, layer / "mlp")

    x = decoder.stack(
        x, lambda x, layer, _: decoder.attention(x, layer / "self_attn", angles, normed=normed), feed_forward
    )
    return decoder.finish(x)


GLM4_MOE = Family(
    _model,
    shape(151552, 4096, 46, 96, 8, 131072)
    | {"intermediate_size": 10944, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1}
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    ("use_qk_norm", *ROUTER_KEYS),
    aliases={"num_mtp_layers": "num_nextn_predict_layers"},
)
