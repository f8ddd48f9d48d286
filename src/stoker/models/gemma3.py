"""Gemma 3: five sliding layers, with a rope of their own, to each full one, and norms on both sides of each block."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import SANDWICH, Decoder
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root, norm_offset=1.0, activation="hidden_activation")
    x = decoder.embed(decoder.width**0.5)  # first, since back ends put an image's rows in the first output
    local = config.section("rope_parameters").section("sliding_attention")
    local_angles = decoder.angles(local.with_defaults(rope_theta=config.number("rope_local_base_freq")))
    full_angles = decoder.angles()
    scale = config.number("query_pre_attn_scalar") ** -0.5

    def mix(x: Value, layer: Module, index: int) -> Value:
        reach = decoder.reach(index, bool((index + 1) % config.integer("sliding_window_pattern")))
        angles = local_angles if reach.window else full_angles
        return decoder.attention(x, layer / "self_attn", angles, scale=scale, reach=reach, normed=True)

    return decoder.finish(decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "mlp"), norms=SANDWICH))


GEMMA3 = Family(
    _model,
    shape(262208, 2304, 26, 8, 4, 131072)
    | {
        "intermediate_size": 9216,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    ("layer_types",),
)
