"""A projector (mmproj): the GGUF file that holds a model's vision tower. The table of kinds reads both ways."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.checkpoint import StoredTower
from stoker.checkpoint.files import File
from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.gguf.header import Metadata, read_header
from stoker.checkpoint.gguf.schema import Tensor
from stoker.checkpoint.gguf.transforms import PLUS_ONE
from stoker.checkpoint.tensors import checked_weights
from stoker.checkpoint.weight import Bytes, Weight

PROCESSOR_KEY = "stoker.image_processor"  # all its settings, as JSON, since llama.cpp has keys for only a few
PATCHES, SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"

_LAYER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_AUDIO = ("a.", "mm.a.")
# In pixels, as Qwen3.5's own processor has them. Most files do not say.
_QWEN_LEAST, _QWEN_MOST = 1 << 16, 1 << 24

Sections = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
"""Settings of the whole model, of its tower, and of its image processor."""


@dataclass(frozen=True)
class Kind:
    """A file is read as the first of `model_types`, and goes with a text model of one of `text_types`.

    `output` is the last matrix, with the axis that is as long as the text model is wide. Files of a kind that
    `may_swap` have long been written with `ffn_up` and `ffn_down` under each other's names.
    """

    model_types: tuple[str, ...]
    text_types: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    settings: Callable[[Metadata], Sections]
    output: tuple[str, int]
    may_swap: bool = False

    def rename(self, name: str, *, to_gguf: bool) -> tuple[str, Tensor] | None:
        """The tensor's name on the other side, and its row of the table."""
        layer = _LAYER.search(name)
        for tensor in self.tensors:
            for ours, theirs in tensor.names():
                given, other = (ours, theirs) if to_gguf else (theirs, ours)
                if name == given.format(number := layer[0] if layer else ""):
                    return other.format(number), tensor
        return None

    def swapped(self, tensors: Mapping[str, Weight], width: int) -> dict[str, Weight]:
        """With the MLP's names exchanged wherever llama.cpp exchanges them, which it decides by shape."""
        out = dict(tensors)
        for name, weight in tensors.items():
            block, found, role = name.partition(".ffn_down.")
            down, up = tensors.get(f"{block}.ffn_down.weight"), f"{block}.ffn_up.{role}"
            if self.may_swap and found and down and down.columns == width and up in tensors:
                out[name], out[up] = tensors[up], weight
        return out


def _size(metadata: Metadata, name: str, default: int | None = None) -> int:
    key = f"clip.vision.{name}"
    value = metadata.require(key, int) if default is None else metadata.get_or(key, default)
    if not 0 < value < 2**31:
        raise metadata.file.error(f"{key} has an impossible value, {value}")
    return value


def _qwen(metadata: Metadata) -> Sections:
    tower = {
        "depth": _size(metadata, "block_count"),
        "num_heads": _size(metadata, "attention.head_count"),
        "spatial_merge_size": _size(metadata, "spatial_merge_size", 2),
        "num_position_embeddings": (_size(metadata, "image_size") // _size(metadata, "patch_size")) ** 2,
    }
    least, most = _size(metadata, "image_min_pixels", _QWEN_LEAST), _size(metadata, "image_max_pixels", _QWEN_MOST)
    return {}, tower, {"min_pixels": least, "max_pixels": most}


def _siglip(metadata: Metadata) -> dict[str, Any]:
    return {
        "num_hidden_layers": _size(metadata, "block_count"),
        "num_attention_heads": _size(metadata, "attention.head_count"),
        "image_size": _size(metadata, "image_size"),
        "layer_norm_eps": metadata.require("clip.vision.attention.layer_norm_epsilon", float),
    }


def _idefics3(metadata: Metadata) -> Sections:
    tile = _size(metadata, "image_size")
    edge = _size(metadata, "preproc_image_size", 4 * tile)  # older files lack it
    processor = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": tile}}
    return {"scale_factor": _size(metadata, "projector.scale_factor")}, _siglip(metadata), processor


def _gemma3(metadata: Metadata) -> Sections:
    edge = _size(metadata, "image_size")
    side = edge // _size(metadata, "patch_size") // _size(metadata, "projector.scale_factor", 4)
    return {"mm_tokens_per_image": side**2}, _siglip(metadata), {"size": {"height": edge, "width": edge}}


def _blocks(prefix: str, names: Mapping[str, str]) -> tuple[Tensor, ...]:
    return tuple(Tensor(f"{prefix}.{{}}.{ours}", f"v.blk.{{}}.{theirs}") for ours, theirs in names.items())


def _siglip_tensors(prefix: str) -> tuple[Tensor, ...]:
    block = {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
    return (
        Tensor(f"{prefix}.embeddings.patch_embedding", "v.patch_embd"),
        Tensor(f"{prefix}.embeddings.position_embedding", "v.position_embd"),
        Tensor(f"{prefix}.post_layernorm", "v.post_ln"),
        *_blocks(f"{prefix}.encoder.layers", block),
    )


_QWEN_BLOCK = {"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
_QWEN_BLOCK |= {"norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}

KINDS = {
    "gemma3": Kind(
        ("gemma3",),
        ("gemma3_text",),
        (
            *_siglip_tensors("vision_tower"),
            Tensor("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", (PLUS_ONE,)),
            Tensor("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight", whole=True),
        ),
        _gemma3,
        ("mm.input_projection.weight", -1),
        may_swap=True,
    ),
    "idefics3": Kind(
        ("idefics3", "smolvlm"),
        ("llama",),
        (*_siglip_tensors("vision_model"), Tensor("connector.modality_projection.proj", "mm.model.fc")),
        _idefics3,
        ("mm.model.fc.weight", 0),
        may_swap=True,
    ),
    "qwen3vl_merger": Kind(
        ("qwen3_5", "qwen3_5_moe"),
        ("qwen3_5_text", "qwen3_5_moe_text"),
        (
            Tensor("visual.patch_embed.proj", "v.patch_embd"),
            Tensor("visual.pos_embed", "v.position_embd"),
            Tensor("visual.merger.norm", "v.post_ln"),
            Tensor("visual.merger.linear_fc1", "mm.0"),
            Tensor("visual.merger.linear_fc2", "mm.2"),
            *_blocks("visual.blocks", _QWEN_BLOCK),
        ),
        _qwen,
        ("mm.2.weight", 0),
    ),
}


def open_projector(path: Path, text: Mapping[str, Any]) -> StoredTower:
    """`text` is the config of the model that it is to serve."""
    header = read_header(file := File(path))
    metadata = header.metadata
    name, kind = _kind(metadata)
    width = _size(metadata, "embedding_length")
    stored = checked_weights(file, (each for each in header.tensors if not each.name.startswith(_AUDIO)))
    stored = kind.swapped(_with_frames_joined(file, stored), width)
    (last, axis), up = kind.output, "v.blk.0.ffn_up.weight"
    if missing := {last, up} - stored.keys():
        raise file.error(f"lacks tensor {min(missing)}")
    if (family := text["model_type"]) not in kind.text_types:
        raise file.error(f"is another model's projector: it is of the kind {name}, and the model is {family}")
    if (made := stored[last].shape[axis]) != text["hidden_size"]:
        raise file.error(f"is another model's projector: its width is {made}, and the model's {text['hidden_size']}")

    config, tower, processor = kind.settings(metadata)
    tower |= {"hidden_size": width, "intermediate_size": stored[up].rows, "patch_size": _size(metadata, "patch_size")}
    processor |= {key: metadata.numbers(f"clip.vision.{key}", 3).tolist() for key in ("image_mean", "image_std")}
    config |= {"model_type": kind.model_types[0], "vision_config": tower, "text_config": {"hidden_size": made}}
    weights = {}
    for theirs, weight in stored.items():
        if (known := kind.rename(theirs, to_gguf=False)) is None:
            raise file.error(f"tensor {theirs} has no place in a projector of the kind {name}")
        weights[known[0]] = replace(known[1].from_gguf(weight, config), name=known[0])
    return StoredTower(config, metadata.json(PROCESSOR_KEY, dict) or processor, weights)


def _kind(metadata: Metadata) -> tuple[str, Kind]:
    file = metadata.file
    if (architecture := metadata.require("general.architecture", str)) != "clip":
        raise file.error(f"is not a projector: its architecture is {architecture}, not clip")
    # The first is for a file that has an audio encoder too.
    name = metadata.get("clip.vision.projector_type", str) or metadata.require("clip.projector_type", str)
    if name not in KINDS:
        raise file.error(f"is a projector of the unsupported kind {name}; supported: {', '.join(KINDS)}")
    if not metadata.get("clip.use_gelu", bool):
        raise file.error("does not set clip.use_gelu, and no other activation is supported")
    return name, KINDS[name]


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
