"""Checkpoints that were saved without a language-model head, or with that in place of the embeddings."""

from collections.abc import Mapping
from typing import Any

from stoker.checkpoint.weight import Weight


def is_classifier(config: Mapping[str, Any]) -> bool:
    return _architecture(config).endswith("ForSequenceClassification")


def lacks_head(config: Mapping[str, Any], weights: Mapping[str, Weight], tied: bool) -> bool:
    saved_alone = _architecture(config).endswith("Model") and not tied and "lm_head.weight" not in weights
    return is_classifier(config) or _is_bare(weights) or saved_alone


def prefixed(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Under the names that a decoder's tensors have beside a head."""
    prefix = "model." * _is_bare(weights)
    return {name if name == "lm_head.weight" else prefix + name: weight for name, weight in weights.items()}


def with_embeddings(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """A tied model may store its one table under the head's name."""
    if "model.embed_tokens.weight" in weights or _is_bare(weights):
        return dict(weights)
    return {"model.embed_tokens.weight" if name == "lm_head.weight" else name: each for name, each in weights.items()}


def _is_bare(weights: Mapping[str, Weight]) -> bool:
    return "embed_tokens.weight" in weights


def _architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
