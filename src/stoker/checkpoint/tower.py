"""A model's vision tower as it is stored: among the tensors in its folder, or in a projector beside its GGUF file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.checkpoint.checkpoint import VISION, Checkpoint, StoredTower
from stoker.checkpoint.files import read_optional_json
from stoker.checkpoint.folder import open_folder
from stoker.checkpoint.gguf.projector import open_projector

# Each release of transformers has nested these in its own way.
_NESTING = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def stored_tower(checkpoint: Checkpoint) -> StoredTower | None:
    """None for a model of text alone. Raises ModelError for a projector that does not go with the model."""
    if checkpoint.projector:
        return open_projector(checkpoint.projector, checkpoint.config)
    return _in_folder(checkpoint) if checkpoint.has_tower else None


def reopen_tower(path: Path, config: Mapping[str, Any]) -> StoredTower:
    """From a checkpoint's projector, or else its folder. `config` is the checkpoint's."""
    return _in_folder(open_folder(path, str(path))) if path.is_dir() else open_projector(path, config)


def _in_folder(checkpoint: Checkpoint) -> StoredTower:
    processor = read_optional_json(checkpoint.path / "processor_config.json").get("image_processor")
    if not isinstance(processor, dict):
        processor = read_optional_json(checkpoint.path / "preprocessor_config.json")
    weights = {_NESTING.sub("", name): each for name, each in checkpoint.weights.items() if VISION.match(name)}
    return StoredTower(checkpoint.config, processor, weights)
