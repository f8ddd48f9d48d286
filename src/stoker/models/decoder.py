"""The blocks that decoder families share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stoker.backends.ops import Ops
from stoker.backends.program import Gating, Program, Projection, Reach, Routing, Value
from stoker.errors import ModelError
from stoker.models.module import Module
from stoker.models.rope import context_length, rope_settings, rotary
from stoker.models.settings import Settings

Block = Callable[[Value, Module, int], Value]
"""Takes the normalised stream, the layer's tensors and its index."""

_ACTIVATIONS = {"silu": Gating("silu"), "gelu_pytorch_tanh": Gating("gelu_tanh")}


class Decoder:
    """Norms multiply by `norm_offset` plus their weight."""

    def __init__(self, ops: Ops, config: Settings, root: Module, *, norm_offset: float = 0.0) -> None:
        self.ops, self.config, self.root = ops, config, root
        self.width = config.integer("hidden_size")
        self.layers = config.integer("num_hidden_layers")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_size = config.integer("head_dim", self.width // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.gating = config.choice("hidden_act", _ACTIVATIONS, "silu")
        self._norm_offset = norm_offset
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} query heads cannot be shared evenly by {self.kv_heads} KV heads")
        self._table = (root / "model.embed_tokens").projection(config.integer("vocab_size"), self.width)

    def embed(self, scale: float = 1.0) -> Value:
        return self.ops.embed(self._table, scale)

    def angles(self, rope: Settings | None = None) -> Value:
        turning = rotary(rope or rope_settings(self.config), self.head_size)
        return self.ops.rope_angles(turning.frequencies, turning.scale)

    def norm(self, x: Value, module: Module, size: int | None = None, scale: float = 1.0) -> Value:
        weight = (module.floats("weight", size or self.width) + self._norm_offset) * scale
        return self.ops.rms_norm(x, weight, self.epsilon)

    def qkv(self, module: Module, *, bias: bool) -> list[Projection]:
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return [(module / name).projection(n * self.head_size, self.width, bias=bias) for name, n in heads.items()]

    def attention(
        self, x: Value, module: Module, angles: Value, *, scale: float | None = None, reach: Reach | None = None
    ) -> Value:
        ops, size, bias = self.ops, self.head_size, self.config.flag("attention_bias", False)
        q, k, v = ops.linears(x, *self.qkv(module, bias=bias))
        q, k = ops.rope(q, angles, size), ops.rope(k, angles, size)
        mixed = ops.attention(q, k, v, size, scale or size**-0.5, reach or Reach())
        return ops.linear(mixed, (module / "o_proj").projection(self.width, mixed.width, bias=bias))

    def mlp(self, x: Value, module: Module, inner: int | None = None) -> Value:
        inner, bias = inner or self.config.integer("intermediate_size"), self.config.flag("mlp_bias", False)
        gate, up = ((module / name).projection(inner, self.width, bias=bias) for name in ("gate_proj", "up_proj"))
        return self.ops.gated_mlp(
            x, gate, up, (module / "down_proj").projection(self.width, inner, bias=bias), self.gating
        )

    def route(self, x: Value, router: Module, count: int, routing: Routing, *, bias: bool = False) -> Value:
        chosen = self.config.integer("num_experts_per_tok")
        if chosen > count:
            raise ModelError(f"the config routes each token to {chosen} experts of {count}")
        logits = self.ops.linear(x, router.projection(count, self.width, bias=bias, sensitive=True))
        return self.ops.route(logits, chosen, routing)

    def stacked_experts(self, module: Module, count: int, inner: int) -> list[Sequence[Projection]]:
        """Experts as GGUF stores them: one stack for each of gate, up and down."""
        gates, ups = (module.stack(name, count, inner, self.width) for name in ("gate_proj", "up_proj"))
        return list(zip(gates, ups, module.stack("down_proj", count, self.width, inner), strict=True))

    def stack(self, x: Value, mix: Block, feed_forward: Block, residual_scale: float = 1.0) -> Value:
        """The usual pre-norm layers."""
        for index in range(self.layers):
            layer = self.root / "model.layers" / index
            x = self.ops.add(x, mix(self.norm(x, layer / "input_layernorm"), layer, index), residual_scale)
            x = self.narrow(x, index)
            x = self.ops.add(
                x, feed_forward(self.norm(x, layer / "post_attention_layernorm"), layer, index), residual_scale
            )
        return x

    def narrow(self, x: Value, index: int) -> Value:
        """Once the last layer has mixed tokens, only the wanted rows matter."""
        return self.ops.wanted(x) if index == self.layers - 1 else x

    def finish(self, x: Value, logit_scale: float = 1.0) -> Program:
        hidden, head = self.norm(x, self.root / "model.norm", scale=logit_scale), self.root / "lm_head"
        projection, tied = replace(self._table, name=head.name), self.config.flag("tie_word_embeddings", False)
        if "weight" in head or not tied:
            stored = head.projection(self._table.weight.rows, self.width)
            # A merged fine-tune may still say that it is tied. As in transformers, a head that differs wins.
            if not tied or not stored.weight.equals(self._table.weight):
                projection = stored
        return self.ops.finish(hidden, projection, context_length(self.config))


def halves(fused: Projection) -> tuple[Projection, Projection]:
    first, second = np.arange(fused.weight.rows).reshape(2, -1)
    return fused.take(first), fused.take(second)
