"""Muse Glimmer in GGUF, which spells the scale of its queries as the weights of a norm."""

from typing import Any

import numpy as np

from stoker.checkpoint.gguf.families.blocks import (
    DENSE,
    LOCAL_THETA,
    SOFTCAP,
    UNSCALED_ROPE,
    WINDOW,
    attention,
    ends,
    layer,
    mlp,
    sandwich_norms,
)
from stoker.checkpoint.gguf.schema import SLIDING_LAYERS, Architecture, ModelFile, Setting
from stoker.checkpoint.gguf.transforms import PLUS_ONE


def _complete(file: ModelFile, config: dict[str, Any]) -> None:
    if "layer_types" in config:
        slides = file.each_layer(SLIDING_LAYERS)
    else:
        period = file.size(SLIDING_LAYERS, 4)
        slides = [(index + 1) % period for index in range(file.layers)]
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    config["rope_theta"] = file.get_or(LOCAL_THETA.key, config["rope_theta"])
    config["layer_rope_theta"] = [config["rope_theta"] if each else 0 for each in slides]
    config["qk_scale_factor"] = _only_value(file, "attn_q_norm.weight") * _only_value(file, "attn_k_norm.weight")


def _only_value(file: ModelFile, ending: str) -> float:
    names = [name for name in file.tensors if name.endswith(ending)]
    values = {value for name in names for value in np.unique(file.tensors.pop(name).floats()).tolist()}
    if len(values) != 1:
        raise file.metadata.file.error(f"its tensors {ending} must all hold one number")
    return float(*values)


MUSE_GLIMMER = Architecture(
    "muse_glimmer_text",
    (*DENSE, WINDOW, SOFTCAP, Setting("output_multiplier", "logit_scale", float)),
    (
        *ends(),
        *sandwich_norms(PLUS_ONE),
        *attention(interleaved=True),
        layer("self_attn.gate_proj", "attn_gate"),
        *mlp(),
    ),
    complete=_complete,
    refused_keys=UNSCALED_ROPE,
    other_keys=(SLIDING_LAYERS, LOCAL_THETA.key),
)
