"""One file a family, written against `graph/ops`."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.checkpoint import Checkpoint, nearest_known
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models import (
    deepseek,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    inkling,
    lfm,
    llama,
    llama4,
    minimax,
    mistral,
    muse_glimmer,
    nemotron,
    phi,
    qwen,
    qwen3_5,
    qwen4,
)
from stoker.models.config_keys import refuse_unsupported, unknown_keys
from stoker.models.encoder import ENCODERS, encoder_weights
from stoker.models.heads import Classifier
from stoker.models.module import Module
from stoker.models.settings import Settings
from stoker.models.wrappers import (
    WRAPPERS,
    is_classifier,
    lacks_head,
    prefixed,
    renamed,
    text_settings,
    text_weights,
    with_embeddings,
)

FAMILIES = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.UNIFIED,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.DENSE,
    "granitemoe": granite.MOE,
    "granitemoehybrid": granite.HYBRID,
    "inkling2_loop_text": inkling.LOOP,
    "inkling2_text": inkling.PLAIN,
    "lfm2": lfm.LFM2,
    "lfm2_moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "llama": llama.LLAMA,
    "llama4_text": llama4.LLAMA4,
    "minimax_m2": minimax.MINIMAX_M2,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "muse_glimmer_text": muse_glimmer.MUSE_GLIMMER,
    "nemotron_h": nemotron.NEMOTRON_H,
    "phi3": phi.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.NEXT,
    "qwen4_exp_text": qwen4.FLASH_NEXT,
    "qwen4_text": qwen4.DENSE,
}
_MODEL_TYPES = FAMILIES | ENCODERS | {wrapper: FAMILIES[held] for wrapper, (held, _) in WRAPPERS.items()}


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    """As a text-only checkpoint has it, with the settings that its config leaves to its family's defaults."""
    config = text_settings(Settings(checkpoint.config))
    if isinstance(name := config.values.get("model_type"), str) and name not in _MODEL_TYPES:
        raise ModelError(f"the model_type {name!r:.80} is not supported; {nearest_known(name, _MODEL_TYPES)}")
    family = config.choice("model_type", _MODEL_TYPES)
    for each in (checkpoint.config, config.values):
        refuse_unsupported(each, family)
    if "num_experts" in config:  # transformers takes either name
        config = config.with_defaults(num_local_experts=config.integer("num_experts"))
    aliased = {name: config.values[alias] for alias, name in family.aliases.items() if alias in config}
    config = Settings({**config.values, **aliased, **family.corrections(config)}).with_defaults(**family.defaults)
    config.require(**family.fixed)
    if config.values["model_type"] in ENCODERS:
        weights = encoder_weights(checkpoint.weights, config)
        return replace(checkpoint, config=config.values, weights=weights, generates=False)
    weights = renamed(text_weights(checkpoint.weights), family.renames)
    if config.flag("tie_word_embeddings", False):
        weights = with_embeddings(weights)
    if lacks_head(checkpoint.config, weights, config.flag("tie_word_embeddings", False)):
        tied = {**config.values, "tie_word_embeddings": True}  # a stand-in, which `trace` drops
        return replace(checkpoint, config=tied, weights=prefixed(weights), generates=False)
    return replace(checkpoint, config=config.values, weights=weights)


def trace(checkpoint: Checkpoint, max_model_len: int | None = None) -> Program:
    """Checks every setting and every tensor's shape on the way. Only LongRoPE depends on `max_model_len`."""
    try:
        text = text_model(checkpoint)
        config, root = Settings({**text.config, "max_model_len": max_model_len}), Module(text.weights)
        program = config.choice("model_type", FAMILIES | ENCODERS).build(Ops(), config, root)
        _classifier(checkpoint, text, root, program)
        root.refuse_unused()
    except ModelError as error:
        raise ModelError(f"{checkpoint.name}: {error}") from None
    if text.generates:
        return program
    context = min(program.context, checkpoint.text_tokens or program.context)
    return replace(program, head=(), logits=program.hidden, context=context)


def ignored_keys(checkpoint: Checkpoint) -> list[str]:
    """The keys of a traced checkpoint's files that may change its results, and that stoker does not apply."""
    text = text_settings(Settings(checkpoint.config))
    family = text.choice("model_type", _MODEL_TYPES)
    unknown = (key for config in (checkpoint.config, text.values) for key in unknown_keys(config, family))
    return list(dict.fromkeys((*checkpoint.ignored_keys, *unknown)))


def corrections(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings that transformers must be given, to compute what the model's maker does."""
    text = text_settings(Settings(checkpoint.config))
    return text.choice("model_type", _MODEL_TYPES).corrections(text)


def read_classifier(checkpoint: Checkpoint, program: Program) -> Classifier | None:
    """Of a checkpoint that has been traced."""
    text = text_model(checkpoint)
    return _classifier(checkpoint, text, Module(text.weights), program)


def state_scale(checkpoint: Checkpoint) -> float:
    """What turns a program's hidden states into transformers'. In some families the final norm scales the logits."""
    config = Settings(text_model(checkpoint).config)
    if config.values["model_type"] == "muse_glimmer_text":
        return 1 / config.number("output_multiplier")
    return config.number("logits_scaling", 1.0) if "granite" in config.values["model_type"] else 1.0


def _classifier(checkpoint: Checkpoint, text: Checkpoint, root: Module, program: Program) -> Classifier | None:
    if not is_classifier(checkpoint.config):
        return None
    own = {name: value for name, value in checkpoint.config.items() if value is not None}  # a wrapper holds the labels
    return Classifier.of(Settings({**text.config, **own}), root, program.hidden.width)
