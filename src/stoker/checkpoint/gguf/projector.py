"""A projector (mmproj): the GGUF file that holds a model's vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.checkpoint import StoredTower
from stoker.checkpoint.files import File
from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.gguf.header import Metadata, read_header
from stoker.checkpoint.gguf.ollama_towers import as_projector
from stoker.checkpoint.gguf.projector_kinds import KINDS, Contents, Kind
from stoker.checkpoint.tensors import checked_weights
from stoker.checkpoint.weight import Bytes, Weight

PROCESSOR_KEY = "stoker.image_processor"  # all its settings, as JSON, since llama.cpp has keys for only a few
PATCHES, SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
ROW_BREAK = "v.token_embd.img_break"  # llama.cpp's copy of an embedding that the text model has

_AUDIO = ("a.", "mm.a.")


def open_projector(path: Path, text: Mapping[str, Any]) -> StoredTower:
    """`text` is the config of the model that it is to serve. Ollama's file of that model is its projector too."""
    header = read_header(file := File(path))
    entries = (each for each in header.tensors if each.name != ROW_BREAK and not each.name.startswith(_AUDIO))
    stored = as_projector(Contents(header.metadata, checked_weights(file, entries), text))
    metadata = stored.metadata
    name, kind = _kind(metadata)
    if (family := text["model_type"]) not in kind.text_types:
        raise file.error(f"is another model's projector: it is of the kind {name}, and the model is {family}")
    if (made := stored.shape(kind.output[0])[kind.output[1]]) != text["hidden_size"]:
        raise file.error(f"is another model's projector: its width is {made}, and the model's {text['hidden_size']}")
    tensors = kind.swapped(_with_frames_joined(file, stored.tensors), stored.size("embedding_length"))

    config, tower, processor = kind.settings(replace(stored, tensors=tensors))
    tower |= {"patch_size": stored.size("patch_size"), **_activation(metadata, kind)}
    colours = (key for key in ("image_mean", "image_std") if f"clip.vision.{key}" in metadata.values)
    processor |= {key: metadata.numbers(f"clip.vision.{key}", 3).tolist() for key in colours}
    config = {"model_type": kind.model_types[0], "vision_config": tower, "text_config": text} | config
    weights = {}
    for theirs, weight in tensors.items():
        if (known := kind.rename(theirs, to_gguf=False)) is None:
            raise file.error(f"tensor {theirs} has no place in a projector of the kind {name}")
        try:
            weights[known[0]] = replace(known[1].from_gguf(weight, tower), name=known[0])
        except ValueError as error:
            raise file.error(f"tensor {theirs} {error}") from None
    return StoredTower(config, metadata.json(PROCESSOR_KEY, dict) or processor, weights)


def _kind(metadata: Metadata) -> tuple[str, Kind]:
    file = metadata.file
    if (architecture := metadata.require("general.architecture", str)) != "clip":
        raise file.error(f"is not a projector: its architecture is {architecture}, not clip")
    # The first is for a file that has an audio encoder too.
    name = metadata.get("clip.vision.projector_type", str) or metadata.require("clip.projector_type", str)
    if name not in KINDS:
        raise file.error(f"is a projector of the unsupported kind {name}; supported: {', '.join(KINDS)}")
    return name, KINDS[name]


def _activation(metadata: Metadata, kind: Kind) -> dict[str, str]:
    found = [name for key, name in kind.activations.items() if metadata.get(key, bool)]
    if kind.activations and not found:
        raise metadata.file.error(f"does not set {' or '.join(kind.activations)}, and no other activation is supported")
    return {"hidden_act": found[0]} if found else {}


def _with_frames_joined(file: File, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """Qwen's patches span two frames of a video, and GGUF has a kernel for each."""
    weights = dict(stored)
    if PATCHES in weights and (second := weights.pop(SECOND_FRAME, None)):
        if (first := weights[PATCHES]).shape != second.shape or len(first.shape) != 4:
            raise file.error(f"tensors {PATCHES} and {SECOND_FRAME} must have the same four axes")

        def read(start: int, stop: int) -> Bytes:
            return Weight.from_floats(PATCHES, np.stack([first.floats(), second.floats()], 2)).read(start, stop)

        weights[PATCHES] = Weight(PATCHES, FORMATS["F32"], (*first.shape[:2], 2, *first.shape[2:]), read)
    return weights
