"""One file a family, written against `backends/ops.py`."""

from collections.abc import Callable

from stoker.backends.ops import Ops
from stoker.backends.program import Program
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.errors import ModelError
from stoker.models import granite, llama
from stoker.models.module import Module
from stoker.models.settings import Settings

FAMILIES: dict[str, Callable[[Ops, Settings, Module], Program]] = {
    "granite": granite.dense,
    "granitemoe": granite.moe,
    "llama": llama.model,
}


def trace(checkpoint: Checkpoint) -> Program:
    """Checks every setting and every tensor's shape on the way."""
    try:
        config, root = Settings(checkpoint.config), Module(checkpoint.weights)
        family = config.choice("model_type", FAMILIES)
        if "quantization_config" in checkpoint.config:
            raise ModelError("checkpoints with a quantization_config are not supported")
        program = family(Ops(), config, root)
        root.refuse_unused()
    except ModelError as error:
        raise ModelError(f"{checkpoint.name}: {error}") from None
    return program
