"""The blocks that decoder families share."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Projection, Reach, Value
from stoker.models.module import Module
from stoker.models.rope import context_length, rope_settings, rotary
from stoker.models.settings import Settings

T = TypeVar("T")
Block = Callable[[Value, Module, int], Value]
"""Takes the normalised stream, the layer's tensors and its index."""

_ACTIVATIONS = {"silu": Gating("silu"), "gelu_pytorch_tanh": Gating("gelu_tanh")}
MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
SIGMOID, PRODUCT = Gating("sigmoid"), Gating("identity")


class Norms(NamedTuple):
    """The names of a layer's norms: before each of its two blocks and, in some families, after each."""

    before: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    after: tuple[str, str] | None = None
    epsilon_after: float | None = None


PRE_NORMS = Norms()
SANDWICH = Norms(
    ("input_layernorm", "pre_feedforward_layernorm"), ("post_attention_layernorm", "post_feedforward_layernorm")
)


class Decoder:
    """Norms multiply by `norm_offset` plus their weight. `activation` names the setting that chooses it.

    With `qkv_bias`, q, k and v have biases whatever the config says.
    """

    def __init__(
        self,
        ops: Ops,
        config: Settings,
        root: Module,
        *,
        norm_offset: float = 0.0,
        qkv_bias: bool = False,
        activation: str = "hidden_act",
    ) -> None:
        self.ops, self.config, self.root = ops, config, root
        self.width = config.integer("hidden_size")
        self.layers = config.integer("num_hidden_layers")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_size = config.integer("head_dim", self.width // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.gating = config.choice(activation, _ACTIVATIONS, "silu")
        self._norm_offset = norm_offset
        self._output_bias = config.flag("attention_bias", False) and not qkv_bias
        self._qkv_bias = self._output_bias or qkv_bias
        self._check_heads()
        self._table = (root / "model.embed_tokens").projection(config.integer("vocab_size"), self.width)

    def with_heads(self, heads: int, kv_heads: int, head_size: int) -> Self:
        """For layers whose attention has another shape."""
        other = copy(self)
        other.heads, other.kv_heads, other.head_size = heads, kv_heads, head_size
        other._check_heads()
        return other

    def _check_heads(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} query heads cannot be shared evenly by {self.kv_heads} KV heads")

    def embed(self, scale: float = 1.0) -> Value:
        return self.ops.embed(self._table, scale)

    def angles(self, rope: Settings | None = None, axis: Callable[[int], int] = lambda _: 0) -> Value:
        """Frequency i turns with the position along `axis(i)`."""
        turning = rotary(rope or rope_settings(self.config), self.head_size)
        axes = [axis(index) for index in range(len(turning.frequencies))]
        return self.ops.rope_angles(turning.frequencies, turning.scale, axes)

    def norm(
        self, x: Value, module: Module, size: int | None = None, scale: float = 1.0, epsilon: float | None = None
    ) -> Value:
        weight = (module.floats("weight", size or self.width) + self._norm_offset) * scale
        return self.ops.rms_norm(x, weight, epsilon or self.epsilon)

    def bare_norm(self, x: Value, size: int | None = None, scale: float = 1.0) -> Value:
        """With no weights."""
        return self.ops.rms_norm(x, np.full(size or x.width, scale, np.float32), self.epsilon)

    def grouped_norm(self, x: Value, module: Module, size: int, scale: float = 1.0) -> Value:
        """Each run of `size` is normalised by itself, and has weights of its own."""
        if size == x.width:
            return self.norm(x, module, size, scale)
        return self.ops.scale(self.bare_norm(x, size, scale), module.floats("weight", x.width) + self._norm_offset)

    def norm_heads(self, q: Value, k: Value, module: Module) -> tuple[Value, Value]:
        return self.norm(q, module / "q_norm", self.head_size), self.norm(k, module / "k_norm", self.head_size)

    def layer_type(self, index: int, kinds: Mapping[str, T], default: str, setting: str = "layer_types") -> T:
        """`default` is for a config that lists none."""
        if setting not in self.config:
            return kinds[default]
        return self.config.items(setting, self.layers)[index].choice(setting, kinds)

    def is_partial(self, index: int, kind: str, default: bool) -> bool:
        """Whether a layer is of this `kind` rather than full attention."""
        return self.layer_type(index, {kind: True, "full_attention": False}, kind if default else "full_attention")

    def reach(self, index: int, slides_by_default: bool) -> Reach:
        slides = self.is_partial(index, "sliding_attention", slides_by_default)
        return Reach(self.config.integer("sliding_window") if slides else 0)

    def heads_of(self, module: Module, count: int) -> Projection:
        return module.projection(count * self.head_size, self.width, bias=self._qkv_bias)

    def qkv(self, module: Module, query_heads: int | None = None) -> list[Projection]:
        heads = {"q_proj": query_heads or self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return [self.heads_of(module / name, count) for name, count in heads.items()]

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        scale: float | None = None,
        reach: Reach | None = None,
        sinks: Floats | None = None,
        causal: bool = False,
    ) -> Value:
        return self.ops.attention(
            q, k, v, self.head_size, scale or self.head_size**-0.5, reach or Reach(), sinks, causal
        )

    def rope(self, q: Value, k: Value, angles: Value | None) -> tuple[Value, Value]:
        return (
            (self.ops.rope(q, angles, self.head_size), self.ops.rope(k, angles, self.head_size)) if angles else (q, k)
        )

    def output(self, mixed: Value, module: Module, name: str = "o_proj") -> Value:
        return self.ops.linear(mixed, (module / name).projection(self.width, mixed.width, bias=self._output_bias))

    def attention(
        self,
        x: Value,
        module: Module,
        angles: Value | None,
        *,
        scale: float | None = None,
        reach: Reach | None = None,
        sinks: Floats | None = None,
        normed: bool = False,
    ) -> Value:
        q, k, v = self.ops.linears(x, *self.qkv(module))
        if normed:
            q, k = self.norm_heads(q, k, module)
        return self.output(self.attend(*self.rope(q, k, angles), v, scale=scale, reach=reach, sinks=sinks), module)

    def mlp(self, x: Value, module: Module, inner: int | None = None, parts: Sequence[str] = MLP_PARTS) -> Value:
        """`parts` names the gate, up and down. If it has two, the first holds the gate and then the up."""
        inner, bias = inner or self.config.integer("intermediate_size"), self.config.flag("mlp_bias", False)
        if len(parts) == 2:
            gate, up = split((module / parts[0]).projection(2 * inner, self.width, bias=bias), inner, inner)
        else:
            gate, up = ((module / name).projection(inner, self.width, bias=bias) for name in parts[:2])
        return self.ops.gated_mlp(
            x, gate, up, (module / parts[-1]).projection(self.width, inner, bias=bias), self.gating
        )

    def stack(
        self, x: Value, mix: Block, feed_forward: Block, residual_scale: float = 1.0, norms: Norms = PRE_NORMS
    ) -> Value:
        """The usual layers, each of two blocks that add to the stream."""
        for index in range(self.layers):
            layer = self.root / "model.layers" / index
            for place, block in enumerate((mix, feed_forward)):
                change = block(self.norm(x, layer / norms.before[place]), layer, index)
                if norms.after:
                    change = self.norm(change, layer / norms.after[place], epsilon=norms.epsilon_after)
                x = self.narrow(self.ops.add(x, change, residual_scale), index)
            self.ops.end_layer(x)
        return x

    def narrow(self, x: Value, index: int) -> Value:
        """Once the last layer has mixed tokens, only the wanted rows matter."""
        return self.ops.wanted(x) if index == self.layers - 1 and not x.wanted else x

    def finish(self, x: Value, logit_scale: float = 1.0) -> Program:
        for index in range(self.config.integer("num_nextn_predict_layers", 0, least=0)):  # which only draft
            (self.root / "model.layers" / (self.layers + index)).ignore()
        return self.head(self.norm(x, self.root / "model.norm", scale=logit_scale))

    def head(self, hidden: Value, vocabulary: int | None = None) -> Program:
        """Only the first `vocabulary` rows, by default all, are tokens."""
        head = self.root / "lm_head"
        projection, tied = replace(self._table, name=head.name), self.config.flag("tie_word_embeddings", False)
        if "weight" in head or not tied:
            stored = head.projection(self._table.weight.rows, self.width)
            # A merged fine-tune may still say that it is tied. As in transformers, a head that differs wins.
            if not tied or not stored.weight.equals(self._table.weight):
                projection = stored
        if vocabulary and vocabulary < projection.weight.rows:
            projection = projection.take(np.arange(vocabulary))
        cap = (
            self.config.number("final_logit_softcapping") if self.config.values.get("final_logit_softcapping") else None
        )
        return self.ops.finish(hidden, projection, context_length(self.config), cap)


def split(fused: Projection, *sizes: int) -> list[Projection]:
    """Into runs of rows."""
    return [fused.take(rows) for rows in np.split(np.arange(fused.weight.rows), np.cumsum(sizes[:-1]))]
