"""Whether a model reads images, where its tower will run, and the memory to set aside for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.chat.images.markers import READS_ONLY_TEXT
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.tower import stored_tower
from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError, ModelError
from stoker.models.vision import tower_of
from stoker.models.vision.tower import Tower
from stoker.planning.devices import find_hardware

_MIB = 1 << 20
# Allowances for a process of its own: PyTorch in RAM, and a CUDA context with its kernels.
_HOST_RUNTIME, _DEVICE_RUNTIME = 1024 * _MIB, 768 * _MIB


@dataclass(frozen=True)
class TowerOutline:
    """Plain data. `path` is the model's folder or its projector, and `files` how they stood when the model loaded."""

    config: Config
    tower: Tower
    path: Path
    model_config: Mapping[str, Any]
    files: object
    weight_bytes: int

    @property
    def device(self) -> str:
        return "cuda:0" if self.config.vision_device == "cuda" else self.config.vision_device

    @property
    def on_torch(self) -> bool:
        return self.device != "cpu" or self.config.backend == "torch"

    @property
    def least_step_tokens(self) -> int:
        """Tokens that see one another cannot be spread over steps."""
        return self.tower.largest_piece(self.config.max_image_tokens) if self.tower.bidirectional else 1

    def describe(self) -> str:
        tokens = self.least_step_tokens if self.tower.bidirectional else self.config.max_image_tokens
        size = human(sum(reserved_for(self).values()))
        return f"up to {tokens} tokens each; {size} is set aside for a tower on {self.device}, which --text-only frees"


def outline_tower(config: Config, checkpoint: Checkpoint) -> TowerOutline | str:
    """Or why images are refused. It reads no tensor."""
    try:
        if (stored := stored_tower(checkpoint)) is None:
            return READS_ONLY_TEXT + ("" if checkpoint.path.is_dir() else ", as does any GGUF file with no projector")
        tower = tower_of(stored)
    except ModelError as error:
        return f"{READS_ONLY_TEXT}, because {error}"
    if config.text_only:
        return f"{READS_ONLY_TEXT}, because it was loaded with --text-only"
    path, size = checkpoint.projector or checkpoint.path, sum(weight.nbytes for weight in stored.weights.values())
    return TowerOutline(config, tower, path, checkpoint.config, state_of_files(path), size)


def reserved_for(outline: TowerOutline | str) -> Mapping[str, int]:
    """Bytes, by device."""
    if isinstance(outline, str):
        return {}
    config = outline.config
    tower = outline.weight_bytes + outline.tower.activation_bytes(config.max_image_tokens)
    host = config.image_cache_memory + _HOST_RUNTIME * outline.on_torch
    return {"cpu": host + tower} if outline.device == "cpu" else {"cpu": host, outline.device: tower + _DEVICE_RUNTIME}


def tower_dtype(outline: TowerOutline) -> str:
    """On the torch back end. Raises ConfigError if its device cannot be used."""
    asked = outline.config.dtype
    if outline.device == "cpu":
        return "float32" if asked == "auto" else asked
    try:
        (gpu,) = find_hardware(Config(model=outline.config.model, device=outline.device)).gpus
    except ConfigError as error:
        raise ConfigError(f"vision_device: {error}") from None
    return asked if asked != "auto" else "bfloat16" if gpu.bf16 else "float16"


def state_of_files(path: Path) -> object:
    files = path.glob("*.safetensors") if path.is_dir() else [path]
    states = ((file.name, file.stat()) for file in files if file.exists())
    return sorted((name, state.st_size, state.st_mtime_ns) for name, state in states)
