"""The blocks that encoders share."""

from collections.abc import Mapping

import numpy as np

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import TOKEN_TYPE_AXIS, Gating, Projection, Value
from stoker.models.module import Module
from stoker.models.rope import rotary
from stoker.models.settings import Settings

SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
GATINGS: Mapping[str, Gating] = {
    "gelu": Gating("gelu"),
    "silu": Gating("silu"),
    "swish": Gating("silu"),
    "gelu_new": Gating("gelu_tanh"),
    "gelu_pytorch_tanh": Gating("gelu_tanh"),
}


class Encoder:
    """Its norms are layer norms, which have a bias if `norm_bias`."""

    def __init__(self, ops: Ops, config: Settings, epsilon: float, *, norm_bias: bool = True) -> None:
        self.ops, self.config, self._epsilon, self._norm_bias = ops, config, epsilon, norm_bias
        self.width, self.inner, self.layers, heads = map(config.integer, SHAPE_KEYS)
        if self.width % heads:
            raise ModelError(f"a width of {self.width} cannot be shared evenly by {heads} heads")
        self.head_size = self.width // heads

    def embed(self, table: Module) -> Value:
        return self.ops.embed(table.projection(self.config.integer("vocab_size"), self.width))

    def add_token_types(self, x: Value, table: Module) -> Value:
        types = table.floats("weight", self.config.integer("type_vocab_size", 2), self.width)
        return self.ops.add_positions(x, types, TOKEN_TYPE_AXIS)

    def norm(self, x: Value, module: Module) -> Value:
        bias = module.floats("bias", self.width) if self._norm_bias else np.zeros(self.width, np.float32)
        return self.ops.layer_norm(x, module.floats("weight", self.width), bias, self._epsilon)

    def angles(self, rope: Settings) -> Value:
        turning = rotary(rope, self.head_size)
        return self.ops.rope_angles(turning.frequencies, turning.scale)

    def attend(self, x: Value, qkv: list[Projection], angles: Value | None = None, radius: int = 0) -> Value:
        """The heads' results, before the output projection."""
        q, k, v = self.ops.linears(x, *qkv)
        if angles is not None:
            q, k = (self.ops.rope(each, angles, self.head_size) for each in (q, k))
        return self.ops.encoder_attention(q, k, v, self.head_size, self.head_size**-0.5, radius)

    def residual(self, x: Value, mixed: Value, output: Projection, index: int) -> Value:
        """x + output(mixed). From the last layer's on, only the wanted rows matter."""
        if index == self.layers - 1:
            x, mixed = self.ops.wanted(x), self.ops.wanted(mixed)
        return self.ops.add(x, self.ops.linear(mixed, output))


def unfused(module: Module, count: int, rows: int, columns: int, *, bias: bool = False) -> list[Projection]:
    """The `count` projections that a module stores one after another."""
    whole = module.projection(count * rows, columns, bias=bias)
    return [whole.take(part) for part in np.arange(count * rows).reshape(count, rows)]
