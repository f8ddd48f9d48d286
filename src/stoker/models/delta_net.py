"""Gated DeltaNet: a layer that mixes tokens through a state of fixed size."""

import numpy as np

from stoker.errors import ModelError
from stoker.graph.program import Gating, Projection, Value
from stoker.models.decoder import Decoder, split
from stoker.models.module import Module

_UNIT_EPSILON = 1e-6
_SILU = Gating("silu")


def delta_net(decoder: Decoder, x: Value, module: Module, gating: Gating = _SILU) -> Value:
    ops, config, width = decoder.ops, decoder.config, decoder.width
    key_heads, key_size = config.integer("linear_num_key_heads"), config.integer("linear_key_head_dim")
    heads, size = config.integer("linear_num_value_heads"), config.integer("linear_value_head_dim")
    if heads % key_heads:
        raise ModelError(f"{heads} DeltaNet value heads cannot be shared evenly by {key_heads} key heads")
    if size % 32:
        raise ModelError(f"the config's linear_value_head_dim must be a multiple of 32, not {size}")
    config.require(hidden_act="silu")  # the convolution has no other
    keys, values = key_heads * key_size, heads * size

    def unit(x: Value, scale: float) -> Value:
        """Each head, scaled to the length `scale`."""
        return ops.rms_norm(x, np.full(key_size, scale * key_size**-0.5, np.float32), _UNIT_EPSILON / key_size)

    taps = module.floats("conv1d.weight", 2 * keys + values, 1, config.integer("linear_conv_kernel_dim"))[:, 0]
    if "in_proj_qkvz.weight" in module:
        fused = (module / "in_proj_qkvz").projection(2 * (keys + values), width)
        inputs = _by_key_head(fused, key_heads, keys, keys, values, values)
    else:
        fused = (module / "in_proj_qkv").projection(2 * keys + values, width)
        inputs = [*split(fused, keys, keys, values), (module / "in_proj_z").projection(values, width)]
    if "in_proj_ba.weight" in module:
        fused = (module / "in_proj_ba").projection(2 * heads, width, sensitive=True)
        inputs += _by_key_head(fused, key_heads, heads, heads)[::-1]
    else:
        inputs += ((module / name).projection(heads, width, sensitive=True) for name in ("in_proj_a", "in_proj_b"))
    *qkv, z, a, b = ops.linears(x, *inputs)
    q, k, v = (
        ops.causal_conv(each, own.T, silu=True) for each, own in zip(qkv, np.split(taps, [keys, 2 * keys]), strict=True)
    )
    rates, biases = -np.exp(module.floats("A_log", heads)), module.floats("dt_bias", heads)
    mixed = ops.delta_rule(unit(q, key_size**-0.5), unit(k, 1), v, a, b, key_size, rates, biases)
    mixed = ops.rms_norm(mixed, module.floats("norm.weight", size), decoder.epsilon)
    return ops.linear(ops.gate(z, mixed, gating), (module / "out_proj").projection(width, values))


def _by_key_head(fused: Projection, key_heads: int, *sizes: int) -> list[Projection]:
    """Qwen3-Next stores each key head's share of every part together."""
    rows = np.arange(fused.weight.rows).reshape(key_heads, -1)
    return [fused.take(part.ravel()) for part in np.split(rows, np.cumsum(sizes[:-1]) // key_heads, axis=1)]
