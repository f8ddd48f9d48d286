"""One file a family, written against `backends/ops.py`."""

from dataclasses import replace

from stoker.backends.ops import Ops
from stoker.backends.program import Program
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.errors import ModelError
from stoker.models import gemma3, gpt_oss, granite, llama, llama4, mistral, qwen, qwen3_5
from stoker.models.module import Module
from stoker.models.multimodal import WRAPPERS, text_settings, text_weights
from stoker.models.settings import Settings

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
_MODEL_TYPES = FAMILIES | {wrapper: FAMILIES[held] for wrapper, (held, _) in WRAPPERS.items()}


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    """As a text-only checkpoint has it, with the settings that its config leaves to its family's defaults."""
    config = text_settings(Settings(checkpoint.config))
    family = config.choice("model_type", _MODEL_TYPES)
    if "num_experts" in config:  # transformers takes either name
        config = config.with_defaults(num_local_experts=config.integer("num_experts"))
    config = config.with_defaults(**family.defaults)
    return replace(checkpoint, config=config.values, weights=text_weights(checkpoint.weights))


def trace(checkpoint: Checkpoint) -> Program:
    """Checks every setting and every tensor's shape on the way."""
    try:
        text = text_model(checkpoint)
        config, root = Settings(text.config), Module(text.weights)
        program = config.choice("model_type", FAMILIES).build(Ops(), config, root)
        root.refuse_unused()
    except ModelError as error:
        raise ModelError(f"{checkpoint.name}: {error}") from None
    return program if checkpoint.generates else replace(program, head=(), logits=program.hidden)
