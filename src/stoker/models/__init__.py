"""One file a family, written against `graph/ops`."""

from dataclasses import replace

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models import gemma3, gpt_oss, granite, llama, llama4, mistral, qwen, qwen3_5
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
    text_settings,
    text_weights,
    with_embeddings,
)

FAMILIES = {
    "gemma3_text": gemma3.GEMMA3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.DENSE,
    "granitemoe": granite.MOE,
    "llama": llama.LLAMA,
    "llama4_text": llama4.LLAMA4,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen.QWEN3_MOE,
}
_MODEL_TYPES = FAMILIES | ENCODERS | {wrapper: FAMILIES[held] for wrapper, (held, _) in WRAPPERS.items()}


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    """As a text-only checkpoint has it, with the settings that its config leaves to its family's defaults."""
    config = text_settings(Settings(checkpoint.config))
    family = config.choice("model_type", _MODEL_TYPES)
    for each in (checkpoint.config, config.values):
        refuse_unsupported(each, family)
    if "num_experts" in config:  # transformers takes either name
        config = config.with_defaults(num_local_experts=config.integer("num_experts"))
    aliased = {name: config.values[alias] for alias, name in family.aliases.items() if alias in config}
    config = Settings({**config.values, **aliased}).with_defaults(**family.defaults)
    if config.values["model_type"] in ENCODERS:
        weights = encoder_weights(checkpoint.weights, config)
        return replace(checkpoint, config=config.values, weights=weights, generates=False)
    weights = text_weights(checkpoint.weights)
    if config.flag("tie_word_embeddings", False):
        weights = with_embeddings(weights)
    if lacks_head(checkpoint.config, weights, config.flag("tie_word_embeddings", False)):
        tied = {**config.values, "tie_word_embeddings": True}  # a stand-in, which `trace` drops
        return replace(checkpoint, config=tied, weights=prefixed(weights), generates=False)
    return replace(checkpoint, config=config.values, weights=weights)


def trace(checkpoint: Checkpoint) -> Program:
    """Checks every setting and every tensor's shape on the way."""
    try:
        text = text_model(checkpoint)
        config, root = Settings(text.config), Module(text.weights)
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


def read_classifier(checkpoint: Checkpoint, program: Program) -> Classifier | None:
    """Of a checkpoint that has been traced."""
    text = text_model(checkpoint)
    return _classifier(checkpoint, text, Module(text.weights), program)


def state_scale(checkpoint: Checkpoint) -> float:
    """What turns a program's hidden states into transformers'. Granite's final norm also divides its logits."""
    return float(checkpoint.config.get("logits_scaling") or 1) if "granite" in checkpoint.config["model_type"] else 1.0


def _classifier(checkpoint: Checkpoint, text: Checkpoint, root: Module, program: Program) -> Classifier | None:
    if not is_classifier(checkpoint.config):
        return None
    own = {name: value for name, value in checkpoint.config.items() if value is not None}  # a wrapper holds the labels
    return Classifier.of(Settings({**text.config, **own}), root, program.hidden.width)
