"""The blocks that decoder families share."""

from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Projection, Reach, Value
from stoker.models.module import Module
from stoker.models.rope import context_length, rope_settings, rotary
from stoker.models.settings import Settings

Block = Callable[[Value, Module, int], Value]
"""Takes the normalised stream, the layer's tensors and its index."""

_ACTIVATIONS = {"silu": Gating("silu"), "gelu_pytorch_tanh": Gating("gelu_tanh")}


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
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} query heads cannot be shared evenly by {self.kv_heads} KV heads")
        self._table = (root / "model.embed_tokens").projection(config.integer("vocab_size"), self.width)

    def embed(self, scale: float = 1.0) -> Value:
        return self.ops.embed(self._table, scale)

    def angles(self, rope: Settings | None = None, axis: Callable[[int], int] = lambda _: 0) -> Value:
        """Frequency i turns with the position along `axis(i)`."""
        turning = rotary(rope or rope_settings(self.config), self.head_size)
        axes = [axis(index) for index in range(len(turning.frequencies))]
        return self.ops.rope_angles(turning.frequencies, turning.scale, axes)

    def norm(self, x: Value, module: Module, size: int | None = None, scale: float = 1.0) -> Value:
        weight = (module.floats("weight", size or self.width) + self._norm_offset) * scale
        return self.ops.rms_norm(x, weight, self.epsilon)

    def norm_heads(self, q: Value, k: Value, module: Module) -> tuple[Value, Value]:
        return self.norm(q, module / "q_norm", self.head_size), self.norm(k, module / "k_norm", self.head_size)

    def is_partial(self, index: int, kind: str, default: bool) -> bool:
        """Whether a layer is of this `kind` rather than full attention. `default` is for a config that lists none."""
        if "layer_types" not in self.config:
            return default
        listed = self.config.items("layer_types", self.layers)[index]
        return listed.choice("layer_types", {kind: True, "full_attention": False})

    def reach(self, index: int, slides_by_default: bool) -> Reach:
        slides = self.is_partial(index, "sliding_attention", slides_by_default)
        return Reach(self.config.integer("sliding_window") if slides else 0)

    def qkv(self, module: Module, query_heads: int | None = None) -> list[Projection]:
        heads = {"q_proj": query_heads or self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return [
            (module / name).projection(count * self.head_size, self.width, bias=self._qkv_bias)
            for name, count in heads.items()
        ]

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        scale: float | None = None,
        reach: Reach | None = None,
        sinks: Floats | None = None,
    ) -> Value:
        return self.ops.attention(q, k, v, self.head_size, scale or self.head_size**-0.5, reach or Reach(), sinks)

    def output(self, mixed: Value, module: Module) -> Value:
        return self.ops.linear(mixed, (module / "o_proj").projection(self.width, mixed.width, bias=self._output_bias))

    def attention(
        self,
        x: Value,
        module: Module,
        angles: Value,
        *,
        scale: float | None = None,
        reach: Reach | None = None,
        sinks: Floats | None = None,
        normed: bool = False,
    ) -> Value:
        q, k, v = self.ops.linears(x, *self.qkv(module))
        if normed:
            q, k = self.norm_heads(q, k, module)
        q, k = (self.ops.rope(each, angles, self.head_size) for each in (q, k))
        return self.output(self.attend(q, k, v, scale=scale, reach=reach, sinks=sinks), module)

    def mlp(self, x: Value, module: Module, inner: int | None = None) -> Value:
        inner, bias = inner or self.config.integer("intermediate_size"), self.config.flag("mlp_bias", False)
        gate, up = ((module / name).projection(inner, self.width, bias=bias) for name in ("gate_proj", "up_proj"))
        return self.ops.gated_mlp(
            x, gate, up, (module / "down_proj").projection(self.width, inner, bias=bias), self.gating
        )

    def stack(self, x: Value, mix: Block, feed_forward: Block, residual_scale: float = 1.0) -> Value:
        """The usual pre-norm layers."""
        for index in range(self.layers):
            layer = self.root / "model.layers" / index
            x = self.ops.add(x, mix(self.norm(x, layer / "input_layernorm"), layer, index), residual_scale)
            x = self.narrow(x, index)
            x = self.ops.add(
                x, feed_forward(self.norm(x, layer / "post_attention_layernorm"), layer, index), residual_scale
            )
            self.ops.end_layer(x)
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
