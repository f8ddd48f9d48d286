"""GGUF's encoders: what they call Hugging Face's settings and tensors, and their classification heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.schema import Architecture, Setting, Tensor
from stoker.checkpoint.gguf.transforms import Values
from stoker.checkpoint.weight import Weight

RANK = 4  # the pooling type of a model that has a classification head
CLASSIFIER_POOLINGS = {1: "mean", 2: "cls"}
LABELS_KEY = "classifier.output_labels"
_GATED = {"geglu": "gelu_new", "swiglu": "silu"}  # llama.cpp also names an activation by the MLP that has it
_WORDPIECE_KEYS = ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents")
# What `translate_config` and `translate_weights` need of any file, and an encoder's config has no place for.
_OF_DECODERS = ("num_key_value_heads", "head_dim", "attention_bias")
_OF_ROPE = ("partial_rotary_factor", "rope_parameters", "rope_scaling")
_REFUSED: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (False,),
    "decision.type": (),
    "decision.block_count": (0,),
}
_SHAPE = (
    Setting("num_hidden_layers", "block_count", int),
    Setting("max_position_embeddings", "context_length", int),
    Setting("hidden_size", "embedding_length", int),
    Setting("intermediate_size", "feed_forward_length", int),
    Setting("num_attention_heads", "attention.head_count", int),
    Setting("num_key_value_heads", "attention.head_count_kv", int, lambda c: c["num_attention_heads"]),
    Setting("head_dim", "attention.key_length", int, lambda c: c["hidden_size"] // c["num_attention_heads"]),
)
_EPSILON = Setting("layer_norm_eps", "attention.layer_norm_epsilon", float)
_THETA = Setting("rope_theta", "rope.freq_base", float, lambda _: 10000.0)
# llama.cpp's tools store a matrix of one row as a vector.
_MATRIX = (Values(lambda matrix: matrix, lambda stored: stored.reshape(-1, stored.shape[-1])),)
_WORDS = Tensor("embeddings.word_embeddings", "token_embd")
_TYPES = Tensor("embeddings.token_type_embeddings.weight", "token_types.weight", _MATRIX, whole=True)
POSITIONS = Tensor("embeddings.position_embeddings.weight", "position_embd.weight", whole=True)


def _layers(module: str, **names: str) -> tuple[Tensor, ...]:
    return tuple(Tensor(f"{module}.{{}}.{name}", f"blk.{{}}.{gguf_name}") for gguf_name, name in names.items())


def _head(inner: str, output: str = "classifier") -> tuple[Tensor, ...]:
    return (
        Tensor(inner, "cls"),
        Tensor(f"{output}.weight", "cls.output.weight", _MATRIX, whole=True),
        Tensor(f"{output}.bias", "cls.output.bias", whole=True),
    )


_EMBEDDINGS = (_WORDS, POSITIONS, Tensor("embeddings.LayerNorm", "token_embd_norm"))
_BERT_LAYERS = _layers(
    "encoder.layer",
    attn_q="attention.self.query",
    attn_k="attention.self.key",
    attn_v="attention.self.value",
    attn_output="attention.output.dense",
    attn_output_norm="attention.output.LayerNorm",
    ffn_up="intermediate.dense",
    ffn_down="output.dense",
    layer_output_norm="output.LayerNorm",
)
_BERT = Architecture(
    "bert", (*_SHAPE, _EPSILON), (*_EMBEDDINGS, _TYPES, *_BERT_LAYERS, *_head("pooler.dense")), refused_keys=_REFUSED
)
# It is only written. With the rows before its first position cut off, a RoBERTa is a BERT.
_ROBERTA = replace(
    _BERT,
    model_type="roberta",
    tensors=(*_EMBEDDINGS, _TYPES, *_BERT_LAYERS, *_head("classifier.dense", "classifier.out_proj")),
    also_stores=("xlm-roberta",),
)
_DISTILBERT = replace(
    _BERT,
    model_type="distilbert",
    tensors=(
        *_EMBEDDINGS,
        *_layers(
            "transformer.layer",
            attn_q="attention.q_lin",
            attn_k="attention.k_lin",
            attn_v="attention.v_lin",
            attn_output="attention.out_lin",
            attn_output_norm="sa_layer_norm",
            ffn_up="ffn.lin1",
            ffn_down="ffn.lin2",
            layer_output_norm="output_layer_norm",
        ),
        *_head("pre_classifier"),
    ),
)
ENCODER_ARCHITECTURES = {
    "bert": _BERT,
    "nomic-bert": Architecture(
        "nomic_bert",
        (*_SHAPE, _EPSILON, _THETA),
        (
            _WORDS,
            _TYPES,
            Tensor("emb_ln", "token_embd_norm"),
            *_layers(
                "encoder.layers",
                attn_qkv="attn.Wqkv",
                attn_output="attn.out_proj",
                attn_output_norm="norm1",
                ffn_up="mlp.fc11",
                ffn_gate="mlp.fc12",
                ffn_down="mlp.fc2",
                layer_output_norm="norm2",
            ),
        ),
        refused_keys=_REFUSED,
    ),
    "modern-bert": Architecture(
        "modernbert",
        (
            *_SHAPE,
            # The converter copies each from the setting of that name. Only the second has any effect in transformers.
            replace(_EPSILON, default=lambda _: 1e-5),
            Setting("norm_eps", "attention.layer_norm_rms_epsilon", float, lambda c: c["layer_norm_eps"]),
            replace(_THETA, name="global_rope_theta"),
            Setting("local_rope_theta", "rope.freq_base_swa", float, lambda _: 10000.0),
            Setting("local_attention", "attention.sliding_window", int),
            Setting("global_attn_every_n_layers", "attention.sliding_window_pattern", int, lambda _: 3),
        ),
        (
            Tensor("embeddings.tok_embeddings", "token_embd"),
            Tensor("embeddings.norm", "token_embd_norm"),
            Tensor("final_norm", "output_norm"),
            *_layers(
                "layers",
                attn_norm="attn_norm",
                attn_qkv="attn.Wqkv",
                attn_output="attn.Wo",
                ffn_norm="mlp_norm",
                ffn_up="mlp.Wi",
                ffn_down="mlp.Wo",
            ),
            *_head("head.dense"),
            Tensor("head.norm", "cls.norm"),
        ),
        # llama.cpp would stretch the rope of the full layers only, and transformers stretches both.
        refused_keys={**_REFUSED, "rope.scaling.factor": (0, 1), "rope.scale_linear": (0, 1)},
        other_keys=("hidden_activation", "classifier.activation", "classifier.pooling_type"),
    ),
}


def encoder_for(model_type: str) -> tuple[str, Architecture] | None:
    """The GGUF architecture that stores an encoder of this type, and its name."""
    for name, architecture in (*ENCODER_ARCHITECTURES.items(), ("bert", _ROBERTA), ("bert", _DISTILBERT)):
        if model_type in (architecture.model_type, *architecture.also_stores):
            return name, architecture
    return None


def stored_encoder(metadata: Metadata, prefix: str, stored: Mapping[str, Weight]) -> Architecture:
    """Only DistilBERT has no token types. llama.cpp takes it for BERT, whose head has tanh where its own has ReLU."""
    architecture = _DISTILBERT if prefix == "bert" and _TYPES.gguf_name not in stored else ENCODER_ARCHITECTURES[prefix]
    if metadata.get("tokenizer.ggml.model", str) == "bert":
        return replace(architecture, other_keys=(*architecture.other_keys, *_WORDPIECE_KEYS))
    return architecture


def as_encoder(checkpoint: Checkpoint, metadata: Metadata, prefix: str, stored: Mapping[str, Weight]) -> Checkpoint:
    """With the settings that only an encoder has, and without those that only a decoder has."""
    unwanted = _OF_DECODERS + (_OF_ROPE if prefix == "bert" else ())
    config = {name: value for name, value in checkpoint.config.items() if name not in unwanted}
    if types := checkpoint.weights.get(_TYPES.name):
        config["type_vocab_size"] = types.rows
    if prefix == "modern-bert":
        config |= _modern_bert(metadata, prefix, stored)
    if _has_head(metadata, prefix, stored):
        config["architectures"] = ["EncoderForSequenceClassification"]
        if f"{prefix}.{LABELS_KEY}" in metadata.values:
            labels = metadata.strings(f"{prefix}.{LABELS_KEY}")
            config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["num_labels"] = stored["cls.output.weight"].rows
    return replace(checkpoint, config=config)


def _modern_bert(metadata: Metadata, prefix: str, stored: Mapping[str, Weight]) -> dict[str, Any]:
    # Files that are older than the key are pooled by the mean, as in llama.cpp.
    if (pooling := metadata.get_or(key := f"{prefix}.classifier.pooling_type", 1)) not in CLASSIFIER_POOLINGS:
        raise metadata.file.error(f"sets {key} to {pooling}; supported: 1 (mean), 2 (first token)")
    activation = metadata.get_or(f"{prefix}.hidden_activation", "gelu")
    return {
        "hidden_activation": _GATED.get(activation, activation),
        "classifier_activation": metadata.get_or(f"{prefix}.classifier.activation", "gelu"),
        "classifier_pooling": CLASSIFIER_POOLINGS[pooling],
        "classifier_bias": "cls.bias" in stored,
    }


def _has_head(metadata: Metadata, prefix: str, stored: Mapping[str, Weight]) -> bool:
    """Few rerankers state their pooling type. A `cls` that is square and alone is left from pretraining."""
    inner, has_output = stored.get("cls.weight"), "cls.output.weight" in stored
    if (has_output and not inner) or (inner and inner.rows != inner.columns):
        raise metadata.file.error(
            "has only the last layer of its classification head, so its scores would be wrong: llama.cpp's converter "
            "drops BERT's pooler. Serve the original model, or convert that with stoker quantize"
        )
    if not has_output and metadata.get(f"{prefix}.pooling_type", int) == RANK:
        raise metadata.file.error(f"sets {prefix}.pooling_type to {RANK} (rank), but has no classification head")
    return has_output
