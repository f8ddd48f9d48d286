"""The vision tower that Ollama keeps inside a model's own file, as the projector that llama.cpp would have."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.projector_kinds import Contents
from stoker.checkpoint.gguf.transforms import rotary_pairs
from stoker.checkpoint.weight import Bytes, Weight

Changes = tuple[dict[str, object], dict[str, Weight]]
"""Keys to add, after `clip.vision.`, and all of the tensors."""

_BLOCK_NAMES = {
    r"\.(layer_norm|norm)([12])\.": r".ln\2.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"(?<=[0-9])\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"(?<=[0-9])\.mlp\.(linear_)?fc2\.": ".ffn_down.",
}


@dataclass(frozen=True)
class _Dialect:
    """`names` are the starts of its tensors' names, and llama.cpp's."""

    kind: str
    names: Mapping[str, str]
    mend: Callable[[Contents], Changes]
    activation: str = "clip.use_gelu"


def as_projector(stored: Contents) -> Contents:
    """A file of any other architecture is unchanged."""
    file, theirs = stored.metadata.file, stored.metadata.values
    if (dialect := _DIALECTS.get(prefix := stored.metadata.get_or("general.architecture", ""))) is None:
        return stored
    keys = {
        key.removeprefix(f"{prefix}.").removeprefix("vision."): value
        for key, value in theirs.items()
        if key.startswith((f"{prefix}.vision.", f"{prefix}.mm.", f"{prefix}.spatial_"))
    }
    values = {f"clip.vision.{key}": value for key, value in keys.items()}
    values |= {"general.architecture": "clip", "clip.projector_type": dialect.kind, dialect.activation: True}
    own = (weight for name, weight in stored.tensors.items() if name.startswith(("v.", "mm.")))
    stored = Contents(Metadata(file, values), {_renamed(each.name, dialect): each for each in own}, stored.text)
    try:
        more, tensors = dialect.mend(stored)
    except ValueError as error:
        raise file.error(f"a tensor of its vision tower {error}") from None
    values |= {f"clip.vision.{key}": value for key, value in more.items()}
    return replace(stored, tensors=tensors)


def _renamed(name: str, dialect: _Dialect) -> str:
    for theirs, ours in dialect.names.items():
        if name == theirs or name.startswith(f"{theirs}."):
            return ours + name.removeprefix(theirs)
    for pattern, ours in _BLOCK_NAMES.items():
        name = re.sub(pattern, ours, name)
    return name


def _gemma3(stored: Contents) -> Changes:
    side = math.isqrt(stored.metadata.get("clip.vision.mm.tokens_per_image", int) or 256)
    return {"projector.scale_factor": stored.size("image_size") // stored.size("patch_size") // side}, {
        **stored.tensors
    }


def _gemma4(stored: Contents) -> Changes:
    """It has a second copy of the clamps' bounds."""
    return {}, {name: each for name, each in stored.tensors.items() if name != "v.clamp_data"}


def _llama4(stored: Contents) -> Changes:
    ratio = stored.metadata.get("clip.vision.pixel_shuffle_ratio", float) or 0.5
    return {"projector.scale_factor": round(1 / ratio)}, {**stored.tensors}


def _pixtral(stored: Contents) -> Changes:
    """Its queries and keys are in Hugging Face's order."""
    heads = stored.size("attention.head_count")
    pairs, shape = rotary_pairs("heads"), {"heads": heads, "head_dim": stored.size("embedding_length") // heads}
    turned = (".attn_q.weight", ".attn_k.weight")
    return {}, {
        name: pairs.to_gguf(each, shape) if name.endswith(turned) else each for name, each in stored.tensors.items()
    }


def _qwen(stored: Contents) -> Changes:
    """Its queries, keys and values are apart, and the first two axes of its patches' kernel are one."""
    tensors, (rows, *frames) = {**stored.tensors}, stored.shape("v.patch_embd")
    tensors["v.patch_embd.weight"] = replace(tensors["v.patch_embd.weight"], shape=(rows // 3, 3, *frames))
    for name in stored.tensors:
        names = [name.replace(".attn_q.", f".attn_{letter}.") for letter in "qkv"]
        if ".attn_q." in name and all(each in tensors for each in names):
            tensors[name.replace(".attn_q.", ".attn_qkv.")] = _joined([tensors.pop(each) for each in names])
    keys: dict[str, object] = {"image_size": math.isqrt(stored.shape("v.position_embd")[0]) * stored.size("patch_size")}
    for ours, theirs in (("image_min_pixels", "shortest_edge"), ("image_max_pixels", "longest_edge")):
        keys[ours] = stored.metadata.get(f"clip.vision.{theirs}", int) or None
    return keys, tensors


def _joined(parts: list[Weight]) -> Weight:
    first = parts[0]
    if any((each.format, each.shape) != (first.format, first.shape) for each in parts):
        raise ValueError(f"differs from {first.name} in its type or shape")

    def read(start: int, stop: int) -> Bytes:
        whole = np.concatenate([each.read(0, each.rows) for each in parts])
        return whole.reshape(joined.rows, -1)[start:stop]

    joined = replace(first, shape=(len(parts) * first.shape[0], *first.shape[1:]), read=read)
    return joined


_QWEN = _Dialect(
    "qwen3vl_merger",
    {
        "v.patch_embed": "v.patch_embd",
        "v.pos_embed": "v.position_embd",
        "v.merger.norm": "v.post_ln",
        "v.merger.linear_fc1": "mm.0",
        "v.merger.linear_fc2": "mm.2",
    },
    _qwen,
)
_DIALECTS = {
    "gemma3": _Dialect(
        "gemma3",
        {
            "v.patch_embedding": "v.patch_embd",
            "v.position_embedding": "v.position_embd",
            "v.post_layernorm": "v.post_ln",
            "mm.mm_input_projection": "mm.input_projection",
            "mm.mm_soft_emb_norm": "mm.soft_emb_norm",
        },
        _gemma3,
    ),
    "gemma4": _Dialect("gemma4v", {}, _gemma4),
    "llama4": _Dialect(
        "llama4",
        {
            "v.patch_embedding": "v.patch_embd",
            "v.class_embedding": "v.class_embd",
            "v.positional_embedding_vlm": "v.position_embd.weight",
            "v.layernorm_pre": "v.pre_ln",
            "v.layernorm_post": "v.post_ln",
            "v.vision_adapter.mlp.fc1": "mm.model.mlp.1",
            "v.vision_adapter.mlp.fc2": "mm.model.mlp.2",
            "mm.linear_1": "mm.model.fc",
        },
        _llama4,
    ),
    "mistral3": _Dialect(
        "pixtral",
        {
            "v.patch_conv": "v.patch_embd",
            "v.encoder_norm": "v.pre_ln",
            "mm.norm": "mm.input_norm",
            "mm.patch_merger.merging_layer": "mm.patch_merger",
            "mm.linear_1": "mm.1",
            "mm.linear_2": "mm.2",
        },
        _pixtral,
        "clip.use_silu",
    ),
    "qwen35": _QWEN,
    "qwen35moe": _QWEN,
}
