"""What differs when the model that is written as GGUF is an encoder."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import TokenType

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.gguf.encoder_vocabularies import CONTINUATION
from stoker.checkpoint.gguf.encoders import CLASSIFIER_POOLINGS, LABELS_KEY, POSITIONS, RANK
from stoker.checkpoint.tokenizer import SPACE_MARK, Tokenizer
from stoker.errors import ModelError
from stoker.graph.ops.positions import AddPositions
from stoker.graph.program import Program
from stoker.models import modern_bert, nomic_bert, read_classifier
from stoker.models.settings import Settings
from stoker.tools.quantize.container import Keys


def as_stored(checkpoint: Checkpoint, program: Program) -> Checkpoint:
    """A text model with its settings where the table of architectures looks, and only the positions that it uses."""
    config, weights = Settings(checkpoint.config), dict(checkpoint.weights)
    changes: dict[str, Any]
    if config.values["model_type"] == "nomic_bert":
        rope = nomic_bert.trained_rope(config).values
        changes = {"max_position_embeddings": nomic_bert.context_length(config), "rope_scaling": rope}
    elif config.values["model_type"] == "modernbert":
        if biased := [name for name in ("norm_bias", "attention_bias", "mlp_bias") if config.flag(name, False)]:
            raise ModelError(f"GGUF has no way to state its {biased[0]}")
        changes = {
            "layer_norm_eps": config.number("norm_eps"),
            "global_rope_theta": modern_bert.layer_rope(config, False).number("rope_theta"),
            "local_rope_theta": modern_bert.layer_rope(config, True).number("rope_theta"),
            "global_attn_every_n_layers": [*modern_bert.sliding_layers(config)[1:], False].index(False) + 1,
        }
    else:
        used = len([op for op in program.body if isinstance(op, AddPositions)][-1].table)
        table = weights[POSITIONS.name]
        weights[POSITIONS.name] = table.slice_rows(table.rows - used, used)
        changes = {"max_position_embeddings": used}
    return replace(checkpoint, config={**config.values, **changes}, weights=weights)


def encoder_keys(checkpoint: Checkpoint, program: Program, prefix: str) -> Keys:
    """Of a text model."""
    config, classifier = Settings(checkpoint.config), read_classifier(checkpoint, program)
    keys: Keys = {"attention.causal": False}
    if prefix == "modern-bert":
        keys["hidden_activation"] = config.values["hidden_activation"]
    if classifier:
        if prefix == "nomic-bert":
            raise ModelError(f"GGUF's {prefix} has no classification head")
        keys |= {"pooling_type": RANK, LABELS_KEY: list(classifier.labels)}
        if prefix == "modern-bert":
            numbers = {name: number for number, name in CLASSIFIER_POOLINGS.items()}
            keys["classifier.pooling_type"] = numbers["mean" if classifier.reads_mean else "cls"]
            keys["classifier.activation"] = config.values.get("classifier_activation") or "gelu"
        if classifier.squashing != ("sigmoid" if len(classifier.labels) == 1 else "softmax"):
            raise ModelError(f"GGUF has no way to state its problem_type, {config.values['problem_type']}")
    elif checkpoint.embedding is None:
        keys["pooling_type"] = 1  # the mean, unless the folder declares another. llama.cpp would pool nothing
    types = {"tokenizer.ggml.token_type_count": config.integer("type_vocab_size", 2)}
    return {f"{prefix}.{key}": value for key, value in keys.items()} | types


def wordpiece_keys(spec: dict[str, Any], tokens: list[str], types: list[TokenType]) -> Keys:
    def stored(token: str, kind: TokenType) -> str:
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
            return token
        return token.removeprefix(CONTINUATION) if token.startswith(CONTINUATION) else SPACE_MARK + token

    keys: Keys = {"model": "bert", "tokens": list(map(stored, tokens, types))}
    for step in _steps(spec["normalizer"]):
        if step["type"] == "BertNormalizer":
            strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
            keys |= {"normalizer.lowercase": step["lowercase"], "normalizer.strip_accents": strips}
    return keys


def unigram_keys(spec: dict[str, Any], size: int) -> Keys:
    scores = [score for _, score in spec["model"]["vocab"]] + [-10000.0] * size
    keys: Keys = {"model": "t5", "scores": np.array(scores[:size], np.float32)}
    keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    for step in _steps(spec["normalizer"]):
        if step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(step["precompiled_charsmap"]), np.uint8)
    return keys


def require_same_pairs(source: Tokenizer, written: Tokenizer) -> None:
    ours, theirs = (each.backend.encode("a", "b") for each in (source, written))
    if (ours.ids, ours.type_ids) != (theirs.ids, theirs.type_ids):
        raise ModelError("GGUF has no way to state how its tokenizer joins a pair of texts")


def _steps(normalizer: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if normalizer:
        yield normalizer
        for inner in normalizer.get("normalizers", ()):
            yield from _steps(inner)
