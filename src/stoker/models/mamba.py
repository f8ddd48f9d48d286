"""Mamba2: a layer that mixes tokens through a decaying state of fixed size."""

import numpy as np

from stoker.errors import ModelError
from stoker.graph.program import Gating, Value
from stoker.models.decoder import Decoder, split
from stoker.models.module import Module
from stoker.models.settings import Settings


def mamba2(decoder: Decoder, x: Value, module: Module) -> Value:
    """Its settings have Granite's names."""
    ops, config, width = decoder.ops, decoder.config, decoder.width
    heads, size = config.integer("mamba_n_heads"), config.integer("mamba_d_head")
    groups, state_size = config.integer("mamba_n_groups"), config.integer("mamba_d_state")
    if heads % groups or size % 16 or state_size % 2:
        raise ModelError(
            f"Mamba2's {heads} heads of {size} must be a multiple of 16 wide, and share {groups} even states equally"
        )
    _refuse_time_step_limit(config)
    inner, keys, bias = heads * size, groups * state_size, config.flag("mamba_proj_bias", False)

    fused = (module / "in_proj").projection(2 * (inner + keys) + heads, width, bias=bias)
    z, *inputs, times = ops.linears(x, *split(fused, inner, inner, keys, keys, heads))
    taps = module.floats("conv1d.weight", inner + 2 * keys, 1, config.integer("mamba_d_conv"))[:, 0].T
    biases = module.floats("conv1d.bias", inner + 2 * keys) if config.flag("mamba_conv_bias", True) else None
    x, b, c = (
        ops.causal_conv(each, taps[:, own], None if biases is None else biases[own], silu=True)
        for each, own in zip(inputs, np.split(np.arange(inner + 2 * keys), [inner, inner + keys]), strict=True)
    )
    terms = -np.exp(module.floats("A_log", heads)), module.floats("dt_bias", heads), module.floats("D", heads)
    gated = ops.gate(z, ops.selective_scan(c, b, x, times, state_size, *terms), Gating("silu"))
    normed = decoder.grouped_norm(gated, module / "norm", inner // groups)
    return ops.linear(normed, (module / "out_proj").projection(width, inner, bias=bias))


def _refuse_time_step_limit(config: Settings) -> None:
    """JSON has no infinity, so configs spell it in several ways."""
    match config.values.get("time_step_limit"):
        case None | [0, {"__float__": "Infinity"}]:
            return
        case [0, float(most)] if most >= 1e38:
            return
    config.refuse("time_step_limit")
