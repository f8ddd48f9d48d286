"""Phi-3 and Phi-4: Llama with fused matrices, and often LongRoPE on part of each head."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program, Reach, Value
from stoker.models.decoder import Decoder, split
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    if (rope := rope_settings(config)).values["rope_type"] in ("su", "yarn"):  # the first configs' names for it
        config = Settings({**config.values, "rope_scaling": {**rope.values, "rope_type": "longrope"}})
    decoder = Decoder(ops, config, root)
    x, angles, window = decoder.embed(), decoder.angles(), config.integer("sliding_window", 0, least=0)
    reach = Reach(window if window < config.integer("max_position_embeddings") else 0)
    sizes = [count * decoder.head_size for count in (decoder.heads, decoder.kv_heads, decoder.kv_heads)]

    def mix(x: Value, layer: Module, _: int) -> Value:
        module = layer / "self_attn"
        q, k, v = ops.linears(x, *split((module / "qkv_proj").projection(sum(sizes), decoder.width), *sizes))
        return decoder.output(decoder.attend(*decoder.rope(q, k, angles), v, reach=reach), module)

    return decoder.finish(
        decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "mlp", parts=("gate_up_proj", "down_proj")))
    )


PHI3 = Family(
    _model,
    shape(32064, 3072, 32, 32, None, 4096)
    | {"intermediate_size": 8192, "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    ("sliding_window", "auto_map"),
    fixed={"lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
)
