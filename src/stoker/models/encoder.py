"""BERT, and the encoders that differ from it only in names and in where positions start. The table of all encoders."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Activation, Program, Projection, Value
from stoker.models.encoder_blocks import SHAPE_KEYS, Encoder
from stoker.models.family import Family
from stoker.models.modern_bert import MODERN_BERT
from stoker.models.module import Module
from stoker.models.nomic_bert import NOMIC_BERT
from stoker.models.settings import Settings
from stoker.models.wrappers import is_classifier

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PREFIX = re.compile(r"^(bert|roberta|distilbert|nomic_bert|model)\.")
_TIED_HEADS = ("cls.predictions.decoder.weight", "lm_head.decoder.weight", "vocab_projector.weight", "decoder.weight")
_PRETRAINING_HEADS = re.compile(r"(cls|lm_head|decoder|vocab_(transform|layer_norm|projector))\.")
_CLASSIFIERS_ONLY = ("pooler.dense.", "head.dense.", "head.norm.")  # others are saved with them too


@dataclass(frozen=True)
class _Layout:
    """The names of modules. RoBERTa's positions `follow_padding`: they start after its pad id."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    has_types: bool = True
    follow_padding: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)

    def family(self) -> Family:
        keys = (*SHAPE_KEYS, "hidden_act", "position_embedding_type", "type_vocab_size")
        return Family(self.build, {"layer_norm_eps": 1e-12}, keys, causal=False, aliases=self.aliases)

    def build(self, ops: Ops, config: Settings, root: Module) -> Program:
        config.choice("position_embedding_type", {"absolute": None}, "absolute")
        encoder = Encoder(ops, config, config.number("layer_norm_eps", 1e-12))
        width, inner, activation = encoder.width, encoder.inner, config.choice("hidden_act", _ACTIVATIONS, "gelu")

        def linear(module: Module, rows: int = width, columns: int = width) -> Projection:
            return module.projection(rows, columns, bias=True)

        x, context = self._embed(encoder, root / "embeddings")
        x = encoder.norm(x, root / "embeddings.LayerNorm")
        for index in range(encoder.layers):
            layer = root / self.layers / index
            mixed = encoder.attend(x, [linear(layer / name) for name in self.qkv])
            x = encoder.norm(encoder.residual(x, mixed, linear(layer / self.output), index), layer / self.norms[0])
            up = ops.activate(ops.linear(x, linear(layer / self.mlp[0], rows=inner)), activation)
            fed = ops.linear(up, linear(layer / self.mlp[1], columns=inner))
            x = encoder.norm(ops.add(x, fed), layer / self.norms[1])
            ops.end_layer(x)
        return ops.finish_encoder(x, context)

    def _embed(self, encoder: Encoder, module: Module) -> tuple[Value, int]:
        """With the number of positions."""
        config, x = encoder.config, encoder.embed(module / "word_embeddings")
        if self.has_types:
            x = encoder.add_token_types(x, module / "token_type_embeddings")
        count = config.integer("max_position_embeddings", 512)
        first = config.integer("pad_token_id", 1, least=0) + 1 if self.follow_padding else 0
        if first >= count:
            raise ModelError(f"the config's pad_token_id leaves none of its {count} positions")
        table = module.floats("position_embeddings.weight", count, encoder.width)
        return encoder.ops.add_positions(x, table[first:]), count - first


_DISTILBERT = _Layout(
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    mlp=("ffn.lin1", "ffn.lin2"),
    norms=("sa_layer_norm", "output_layer_norm"),
    has_types=False,
    aliases={
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    },
)
ENCODERS = {
    "bert": _Layout().family(),
    "distilbert": _DISTILBERT.family(),
    "modernbert": MODERN_BERT,
    "nomic_bert": NOMIC_BERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), _Layout(follow_padding=True).family()),
}


def encoder_weights(weights: Mapping[str, Weight], config: Settings) -> dict[str, Weight]:
    """Under the names of an encoder that was saved without a head. One whose new name is taken keeps its old one."""
    table = f"embeddings.{'tok' if config.values['model_type'] == 'modernbert' else 'word'}_embeddings.weight"
    tied, unread = config.flag("tie_word_embeddings", True), () if is_classifier(config.values) else _CLASSIFIERS_ONLY
    renamed: dict[str, Weight] = {}
    for name, weight in weights.items():
        plain = _PREFIX.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if not _PRETRAINING_HEADS.match(plain) and not plain.startswith(unread):
            renamed[name if plain in weights or plain in renamed else plain] = weight
        elif tied and plain in _TIED_HEADS and not any(each.endswith(table) for each in weights):
            renamed[table] = weight
    return renamed
