"""The text model inside a multimodal checkpoint."""

import re
from collections.abc import Mapping

from stoker.checkpoint.weight import Weight
from stoker.models.settings import Settings

# What each wrapper holds, and whether it ties the head to the embeddings, where its config does not say.
WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "idefics3": ("llama", False),
    "llama4": ("llama4_text", False),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "smolvlm": ("llama", False),
}

# Each release of transformers has nested these in its own order.
_TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.|text_model\.)+(model\.)?")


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
    return Settings(text)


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
