"""A model's vision tower as a projector (mmproj) file. Its weights are not rounded."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker.checkpoint.checkpoint import Checkpoint, StoredTower
from stoker.checkpoint.formats import FORMATS, GGUF_FORMATS
from stoker.checkpoint.gguf.projector import PATCHES, PROCESSOR_KEY, ROW_BREAK, SECOND_FRAME
from stoker.checkpoint.gguf.projector_kinds import KINDS, Kind
from stoker.checkpoint.quantize import row_runs
from stoker.checkpoint.tower import stored_tower
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings
from stoker.models.vision import tower_of
from stoker.models.vision.gemma4 import Gemma4Images
from stoker.models.vision.idefics3 import Idefics3
from stoker.models.vision.pixtral import Pixtral
from stoker.models.vision.qwen3_5 import Qwen
from stoker.models.vision.tower import GATINGS, Tower
from stoker.models.wrappers import text_weights, with_embeddings
from stoker.tools.quantize.container import Keys, lay_out
from stoker.tools.quantize.writer import atomic_file

# llama.cpp does more with these than multiply by them, so they are F32, as vectors are.
_FULL_PRECISION = (PATCHES, SECOND_FRAME, "v.position_embd.weight", "mm.input_projection.weight")


@dataclass(frozen=True)
class Projector:
    keys: Keys
    tensors: Mapping[str, Weight]

    def write(self, path: Path) -> int:
        """Returns the file's size."""
        layout = lay_out(self.keys, self.tensors)
        with atomic_file(path, layout.size) as draft:
            draft.write(0, layout.header)
            for name, weight in self.tensors.items():
                for start, stop in row_runs(weight):
                    rows = np.ascontiguousarray(weight.read(start, stop)).ravel()
                    draft.write(layout.offsets[name] + start * weight.format.row_bytes(weight.columns), rows.data)
        return layout.size


def plan_projector(checkpoint: Checkpoint) -> Projector | None:
    """None for a model of text alone. Raises ModelError for a tower that stoker cannot run, or GGUF cannot state."""
    if (stored := stored_tower(checkpoint)) is None:
        return None
    tower = tower_of(stored)
    places = len(tower.trace(Module(stored.weights)).places)  # which checks every shape
    name, kind = next(each for each in KINDS.items() if stored.config["model_type"] in each[1].model_types)
    keys: Keys = {"general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": name}
    keys |= {"clip.has_vision_encoder": True, PROCESSOR_KEY: json.dumps(stored.processor), **_activation(tower, kind)}
    keys |= {f"clip.vision.{key}": value for key, value in _settings(tower, places).items()}
    tensors = kind.swapped(_tensors(stored, tower, kind), tower.config.integer("hidden_size"))
    return Projector(keys, tensors | ({ROW_BREAK: _row_break(checkpoint, tower)} if isinstance(tower, Pixtral) else {}))


def _activation(tower: Tower, kind: Kind) -> Keys:
    own = GATINGS.get(str(tower.config.values.get("hidden_act", "gelu_pytorch_tanh")))
    keys: Keys = {key: True for key, name in kind.activations.items() if GATINGS[name] == own}
    if kind.activations and not keys:
        raise ModelError("GGUF has no way to state its vision tower's hidden_act")
    return keys or {"clip.use_gelu": True}


def _settings(tower: Tower, places: int) -> Keys:
    config = tower.config
    keys: Keys = {
        "embedding_length": config.integer("hidden_size"),
        "feed_forward_length": config.integer("intermediate_size"),
        "projection_dim": tower.text_width,
        "patch_size": tower.patch,
        "image_mean": tower.mean,
        "image_std": tower.deviation,
        "attention.layer_norm_epsilon": tower.epsilon,
    }
    _require(rope_settings(config), rope_theta=100 if isinstance(tower, Gemma4Images) else 1e4)
    if isinstance(tower, Gemma4Images):
        _require(config, hidden_activation="gelu_pytorch_tanh")
        return keys | {
            "block_count": config.values.get("num_hidden_layers", 0),
            "attention.head_count": config.values.get("num_attention_heads", 0),
            "image_size": 224,  # which llama.cpp needs, and does not use
            "patch_size": config.integer("patch_size", 16),
            "projector.scale_factor": config.integer("pooling_kernel_size", 3),
        }
    if isinstance(tower, Qwen):
        _require(config, temporal_patch_size=2)
        return keys | {
            "block_count": config.integer("depth"),
            "attention.head_count": config.integer("num_heads"),
            "image_size": math.isqrt(places) * tower.patch,
            "spatial_merge_size": tower.merge,
        }
    keys["block_count"] = config.integer("num_hidden_layers")
    keys["attention.head_count"] = config.integer("num_attention_heads")
    if isinstance(tower, Pixtral):
        _require(tower.whole, projector_hidden_act="gelu")
        return keys | {"image_size": tower.longest_edge, "spatial_merge_size": tower.merge}
    if isinstance(tower, Idefics3):
        keys["preproc_image_size"] = tower.longest_edge
    return keys | {"image_size": config.integer("image_size"), "projector.scale_factor": tower.merge}


def _require(config: Settings, **only: object) -> None:
    for name, value in only.items():
        if name in config and config.values[name] != value:
            raise ModelError(f"GGUF has no way to state its vision tower's {name}")


def _row_break(checkpoint: Checkpoint, tower: Pixtral) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        token = checkpoint.load_tokenizer().added_tokens[tower.row_break]
        table = with_embeddings(text_weights(checkpoint.weights))["model.embed_tokens.weight"]
        return np.ascontiguousarray(table.float_rows(token, token + 1)).view(np.uint8)

    return Weight(ROW_BREAK, FORMATS["F32"], (tower.text_width,), read)


def _tensors(stored: StoredTower, tower: Tower, kind: Kind) -> dict[str, Weight]:
    """One that the table lacks, such as SigLIP's pooling head, is not run either."""
    tensors = {}
    for name, weight in stored.weights.items():
        if known := kind.rename(name, to_gguf=True):
            tensors[known[0]] = known[1].to_gguf(weight, tower.config.values)
    if len(tensors[PATCHES].shape) == 5:
        frames = tensors[PATCHES].floats()
        tensors |= {name: Weight.from_floats(name, frames[:, :, at]) for at, name in enumerate((PATCHES, SECOND_FRAME))}
    return {name: each if _stays(name, each) else _as_floats(each) for name, each in tensors.items()}


def _stays(name: str, weight: Weight) -> bool:
    plain = weight.format.name in GGUF_FORMATS and weight.row_scales is None and weight.column_order is None
    return plain and len(weight.shape) == 2 and name not in _FULL_PRECISION


def _as_floats(weight: Weight) -> Weight:
    return Weight(
        weight.name,
        FORMATS["F32"],
        weight.shape,
        lambda start, stop: np.ascontiguousarray(weight.float_rows(start, stop)).view(np.uint8),
    )
