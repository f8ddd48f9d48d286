"""gpt-oss: attention with sinks, sliding in every other layer, and experts with biases and a clamped gate."""

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import Experts, alternating, route, separate_stacks
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings

_SWIGLU_ALPHA = 1.702


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    if config.number("swiglu_alpha", _SWIGLU_ALPHA) != _SWIGLU_ALPHA:
        raise ModelError(f"the config's swiglu_alpha must be {_SWIGLU_ALPHA}")
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), decoder.angles()
    count, inner = config.integer("num_local_experts"), config.integer("intermediate_size")
    gating = Gating("clamped_swiglu", config.number("swiglu_limit"))

    def mix(x: Value, layer: Module, index: int) -> Value:
        module, reach = layer / "self_attn", decoder.reach(index, index % 2 == 0)
        return decoder.attention(x, module, angles, reach=reach, sinks=module.floats("sinks", decoder.heads))

    def feed_forward(x: Value, layer: Module, _: int) -> Value:
        routes = route(decoder, x, layer / "mlp.router", count, "softmax_of_chosen", bias=True)
        return ops.experts(x, routes, _experts(layer / "mlp.experts", count, decoder.width, inner), gating)

    return decoder.finish(decoder.stack(x, mix, feed_forward))


def _experts(module: Module, count: int, width: int, inner: int) -> Experts:
    """Gate and up alternate row by row. MXFP4 stacks are stored the usual way round, and float ones transposed."""
    if "gate_proj" in module:
        return separate_stacks(module, count, width, inner, bias=True)
    suffix = "_blocks" if "gate_up_proj_blocks" in module else ""
    fused, downs = (
        module.stack(name + suffix, count, rows, columns, bias=f"{name}_bias", transposed=not suffix)
        for name, rows, columns in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner))
    )
    return alternating(fused, downs)


GPT_OSS = Family(
    _model,
    shape(201088, 2880, 36, 64, 8, 131072)
    | {
        "intermediate_size": 2880,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    ("layer_types", "swiglu_alpha", "num_experts"),
)
