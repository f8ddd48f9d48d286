"""Vision towers, one file a family: how an image is cut up and spelt in a prompt, and the operations that encode it."""

from collections.abc import Callable

from stoker.checkpoint.checkpoint import VISION, Checkpoint
from stoker.checkpoint.files import read_optional_json
from stoker.errors import ModelError
from stoker.models.settings import Settings
from stoker.models.vision.idefics3 import Idefics3
from stoker.models.vision.qwen3_5 import Qwen
from stoker.models.vision.tower import Tower

TOWERS: dict[str, Callable[[Settings, Settings], Tower]] = {
    "idefics3": Idefics3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": Idefics3,
}


def find_tower(checkpoint: Checkpoint) -> Tower | None:
    """None for a model of text alone. Raises ModelError if it has a tower that cannot be run. It reads no tensor."""
    config, folder = Settings(checkpoint.config), checkpoint.path
    if "vision_config" not in config:
        return None
    if (family := str(config.values.get("model_type"))) not in TOWERS:
        raise ModelError(f"stoker does not run the vision tower of {family}, only those of {', '.join(TOWERS)}")
    if not any(map(VISION.match, checkpoint.weights)):
        raise ModelError("its files lack the vision tower's tensors")
    processor = read_optional_json(folder / "processor_config.json").get("image_processor")
    if not isinstance(processor, dict) and not (processor := read_optional_json(folder / "preprocessor_config.json")):
        raise ModelError("it has no preprocessor_config.json, which says how to prepare an image")
    return TOWERS[family](config, Settings(processor))
