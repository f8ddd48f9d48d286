"""Checkpoints that hold a text model in another form: inside a multimodal one, or without its head."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.checkpoint.weight import Weight
from stoker.models.settings import Settings

# What each wrapper holds, and whether it ties the head to the embeddings, where its config does not say.
WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "idefics3": ("llama", False),
    "inkling2": ("inkling2_text", False),
    "inkling2_loop": ("inkling2_loop_text", False),
    "lfm2_vl": ("lfm2", True),
    "lfm3_vl": ("lfm3", True),
    "llama4": ("llama4_text", False),
    "mistral3": ("mistral", True),
    "muse_glimmer": ("muse_glimmer_text", False),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen4": ("qwen4_text", False),
    "qwen4_exp": ("qwen4_exp_text", False),
    "smolvlm": ("llama", False),
}
# Each release of transformers has nested these in its own order.
_TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.|text_model\.|backbone\.|llm\.)+(model\.)?")


def text_settings(config: Settings) -> Settings:
    wrapper = config.values.get("model_type")
    if not isinstance(wrapper, str) or wrapper not in WRAPPERS:
        return config
    model_type, tied = WRAPPERS[wrapper]
    if "text_config" not in config:
        return Settings({**config.values, "model_type": model_type})
    text = dict(config.section("text_config").values)
    if text.get("model_type") in (None, wrapper):
        text["model_type"] = model_type
    if config.flag("tie_word_embeddings", tied):
        text["tie_word_embeddings"] = True
    return Settings(text).with_defaults(image_token_id=config.values.get("image_token_id"))


def text_weights(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Under the names of a text-only checkpoint. One whose new name is taken keeps its old one, and so is refused."""
    renamed = {}
    for name, weight in weights.items():
        if prefix := _TEXT_PREFIX.match(name):
            rest = name[prefix.end() :]
            plain = rest if rest.startswith("lm_head.") else f"model.{rest}"
            if plain not in weights and plain not in renamed:
                name = plain
        renamed[name] = weight
    return renamed


def renamed(weights: Mapping[str, Weight], renames: Mapping[str, str]) -> dict[str, Weight]:
    """As in `text_weights`, a tensor whose new name is taken keeps its old one."""
    result = dict(weights)
    for pattern, replacement in renames.items():
        for name in filter(re.compile(pattern).search, list(result)):
            if (new := re.sub(pattern, replacement, name)) not in result:
                result[new] = result.pop(name)
    return result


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
