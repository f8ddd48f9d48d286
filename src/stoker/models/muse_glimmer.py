"""Muse Glimmer: three sliding layers to each full one, which has no rope, with a gate on attention's output."""

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.decoder import SANDWICH, SIGMOID, Decoder
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root, norm_offset=1.0, activation="hidden_activation")
    x, angles, size = decoder.bare_norm(decoder.embed()), decoder.angles(), decoder.head_size

    def mix(x: Value, layer: Module, index: int) -> Value:
        module, slides = layer / "self_attn", bool((decoder.layers - 1 - index) % 4)
        gates = (module / "gate_proj").projection(decoder.heads * size, decoder.width)
        q, k, v, gate = ops.linears(x, *decoder.qkv(module), gates)
        q, k = decoder.bare_norm(q, size, config.number("qk_scale_factor")), decoder.bare_norm(k, size)
        turns = _turns(config, index, decoder.layers) if "layer_rope_theta" in config else slides
        mixed = decoder.attend(*decoder.rope(q, k, angles if turns else None), v, reach=decoder.reach(index, slides))
        return decoder.output(ops.gate(gate, mixed, SIGMOID), module)

    norms = SANDWICH._replace(epsilon_after=config.number("post_norm_eps"))
    x = decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "mlp"), norms=norms)
    weight = root.floats("model.norm.weight", decoder.width)  # the one norm with no 1 added
    return decoder.head(ops.rms_norm(x, weight * config.number("output_multiplier"), decoder.epsilon))


def _turns(config: Settings, index: int, layers: int) -> bool:
    theta = config.items("layer_rope_theta", layers)[index].values["layer_rope_theta"]
    if theta and theta != rope_settings(config).number("rope_theta", 10000.0):
        raise ModelError("the config's layer_rope_theta must be 0 or its rope_theta in every layer")
    return bool(theta)


MUSE_GLIMMER = Family(
    _model,
    shape(202048, 6656, 52, 32, 2, 131072)
    | {
        "intermediate_size": 19968,
        "head_dim": 128,
        "hidden_activation": "silu",
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
        "final_logit_softcapping": 20.0,
    },
    ("layer_types", "layer_rope_theta"),
)
