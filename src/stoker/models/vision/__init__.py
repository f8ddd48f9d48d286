"""Vision towers, one file a family: how an image is cut up and spelt in a prompt, and the operations that encode it."""

from collections.abc import Callable

from stoker.checkpoint.checkpoint import StoredTower
from stoker.errors import ModelError
from stoker.models.settings import Settings
from stoker.models.vision.gemma3 import Gemma3
from stoker.models.vision.gemma4 import Gemma4, Gemma4Unified
from stoker.models.vision.idefics3 import Idefics3
from stoker.models.vision.llama4 import Llama4
from stoker.models.vision.pixtral import Pixtral
from stoker.models.vision.qwen3_5 import Qwen
from stoker.models.vision.tower import Tower

TOWERS: dict[str, Callable[[Settings, Settings], Tower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "llama4": Llama4,
    "mistral3": Pixtral,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": Idefics3,
}


def tower_of(stored: StoredTower) -> Tower:
    """Raises ModelError if it cannot be run. It reads no tensor."""
    if (family := str(stored.config.get("model_type"))) not in TOWERS:
        raise ModelError(f"stoker does not run the vision tower of {family}, only those of {', '.join(TOWERS)}")
    if not stored.weights:
        raise ModelError("its files lack the vision tower's tensors")
    if not stored.processor:
        raise ModelError("it has no preprocessor_config.json, which says how to prepare an image")
    return TOWERS[family](Settings(stored.config), Settings(stored.processor))
