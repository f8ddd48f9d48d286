"""BERT, and the encoders that differ from it only in names and in where positions start."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import TOKEN_TYPE_AXIS, Activation, Program, Projection, Value
from stoker.models.family import Family
from stoker.models.module import Module
from stoker.models.settings import Settings

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PREFIX = re.compile(r"^(bert|roberta|distilbert)\.")
_TABLE = "embeddings.word_embeddings.weight"
_TIED_HEADS = ("cls.predictions.decoder.weight", "lm_head.decoder.weight", "vocab_projector.weight")
_PRETRAINING_HEADS = re.compile(r"(cls|lm_head|vocab_(transform|layer_norm|projector))\.")


@dataclass(frozen=True)
class _Layout:
    """The names of settings, then of modules. RoBERTa's positions `follow_padding`: they start after its pad id."""

    width: str = "hidden_size"
    inner: str = "intermediate_size"
    depth: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    has_types: bool = True
    follow_padding: bool = False

    def family(self) -> Family:
        names = (self.width, self.inner, self.depth, self.heads, self.activation)
        return Family(
            self.build, keys=(*names, "layer_norm_eps", "position_embedding_type", "type_vocab_size"), causal=False
        )

    def build(self, ops: Ops, config: Settings, root: Module) -> Program:
        config.choice("position_embedding_type", {"absolute": None}, "absolute")
        width, inner, depth, heads = map(config.integer, (self.width, self.inner, self.depth, self.heads))
        if width % heads:
            raise ModelError(f"a width of {width} cannot be shared evenly by {heads} heads")
        activation, epsilon = (
            config.choice(self.activation, _ACTIVATIONS, "gelu"),
            config.number("layer_norm_eps", 1e-12),
        )

        def norm(x: Value, module: Module) -> Value:
            return ops.layer_norm(x, module.floats("weight", width), module.floats("bias", width), epsilon)

        def linear(module: Module, rows: int = width, columns: int = width) -> Projection:
            return module.projection(rows, columns, bias=True)

        x, context = self._embed(ops, config, root / "embeddings", width)
        x = norm(x, root / "embeddings.LayerNorm")
        for index in range(depth):
            layer = root / self.layers / index
            q, k, v = ops.linears(x, *(linear(layer / name) for name in self.qkv))
            mixed = ops.encoder_attention(q, k, v, width // heads, (width // heads) ** -0.5)
            if index == depth - 1:  # from here, only the wanted rows matter
                x, mixed = ops.wanted(x), ops.wanted(mixed)
            x = norm(ops.add(x, ops.linear(mixed, linear(layer / self.output))), layer / self.norms[0])
            up = ops.activate(ops.linear(x, linear(layer / self.mlp[0], rows=inner)), activation)
            x = norm(ops.add(x, ops.linear(up, linear(layer / self.mlp[1], columns=inner))), layer / self.norms[1])
            ops.end_layer(x)
        if "pooler.dense.weight" in root:  # only BERT's classifiers read it
            linear(root / "pooler.dense")
        return ops.finish_encoder(x, context)

    def _embed(self, ops: Ops, config: Settings, module: Module, width: int) -> tuple[Value, int]:
        """With the number of positions."""
        x = ops.embed((module / "word_embeddings").projection(config.integer("vocab_size"), width))
        if self.has_types:
            types = module.floats("token_type_embeddings.weight", config.integer("type_vocab_size", 2), width)
            x = ops.add_positions(x, types, TOKEN_TYPE_AXIS)
        count = config.integer("max_position_embeddings", 512)
        first = config.integer("pad_token_id", 1, least=0) + 1 if self.follow_padding else 0
        if first >= count:
            raise ModelError(f"the config's pad_token_id leaves none of its {count} positions")
        return ops.add_positions(x, module.floats("position_embeddings.weight", count, width)[first:]), count - first


_DISTILBERT = _Layout(
    *("dim", "hidden_dim", "n_layers", "n_heads", "activation"),
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    mlp=("ffn.lin1", "ffn.lin2"),
    norms=("sa_layer_norm", "output_layer_norm"),
    has_types=False,
)
ENCODERS = {
    "bert": _Layout().family(),
    "distilbert": _DISTILBERT.family(),
    **dict.fromkeys(("roberta", "xlm-roberta"), _Layout(follow_padding=True).family()),
}


def encoder_weights(weights: Mapping[str, Weight], tied: bool) -> dict[str, Weight]:
    """Under the names of an encoder that was saved without a head. One whose new name is taken keeps its old one."""
    renamed: dict[str, Weight] = {}
    for name, weight in weights.items():
        plain = _PREFIX.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if not _PRETRAINING_HEADS.match(plain):
            renamed[name if plain in weights or plain in renamed else plain] = weight
        elif tied and plain in _TIED_HEADS and not any(each.endswith(_TABLE) for each in weights):
            renamed[_TABLE] = weight
    return renamed
