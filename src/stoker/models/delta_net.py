"""Gated DeltaNet: a layer that mixes tokens through a state of fixed size."""

import numpy as np

from stoker.errors import ModelError
from stoker.graph.program import Gating, Value
from stoker.models.decoder import Decoder
from stoker.models.module import Module

_UNIT_EPSILON = 1e-6


def delta_net(decoder: Decoder, x: Value, module: Module) -> Value:
    ops, config, width = decoder.ops, decoder.config, decoder.width
    key_heads, key_size = config.integer("linear_num_key_heads"), config.integer("linear_key_head_dim")
    heads, size = config.integer("linear_num_value_heads"), config.integer("linear_value_head_dim")
    if heads % key_heads:
        raise ModelError(f"{heads} DeltaNet value heads cannot be shared evenly by {key_heads} key heads")
    if size % 32:
        raise ModelError(f"the config's linear_value_head_dim must be a multiple of 32, not {size}")
    gating = config.choice("hidden_act", {"silu": Gating("silu")}, "silu")  # the convolution has no other
    keys, values = key_heads * key_size, heads * size

    def unit(x: Value, scale: float) -> Value:
        """Each head, scaled to the length `scale`."""
        return ops.rms_norm(x, np.full(key_size, scale * key_size**-0.5, np.float32), _UNIT_EPSILON / key_size)

    fused = (module / "in_proj_qkv").projection(2 * keys + values, width)
    taps = module.floats("conv1d.weight", fused.weight.rows, 1, config.integer("linear_conv_kernel_dim"))[:, 0]
    channels = np.split(np.arange(fused.weight.rows), [keys, 2 * keys])
    *qkv, z, a, b = ops.linears(
        x,
        *map(fused.take, channels),
        (module / "in_proj_z").projection(values, width),
        *((module / name).projection(heads, width, sensitive=True) for name in ("in_proj_a", "in_proj_b")),
    )
    q, k, v = (ops.causal_conv(each, taps[rows].T) for each, rows in zip(qkv, channels, strict=True))
    rates, biases = -np.exp(module.floats("A_log", heads)), module.floats("dt_bias", heads)
    mixed = ops.delta_rule(unit(q, key_size**-0.5), unit(k, 1), v, a, b, key_size, rates, biases)
    mixed = ops.rms_norm(mixed, module.floats("norm.weight", size), decoder.epsilon)
    return ops.linear(ops.gate(z, mixed, gating), (module / "out_proj").projection(width, values))
