"""The kinds of projector: what each calls a vision tower's settings and tensors. The table reads both ways."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.schema import Tensor
from stoker.checkpoint.gguf.transforms import (
    PLUS_ONE,
    SWAPPED_AXES,
    Columns,
    Config,
    Regrouping,
    Rows,
    Transform,
    Values,
    rotary_pairs,
)
from stoker.checkpoint.weight import Floats, Weight

_LAYER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
# In pixels, as Qwen3.5's own processor has them. Most files do not say.
_QWEN_LEAST, _QWEN_MOST = 1 << 16, 1 << 24
_HALVES: dict[str, Any] = {"image_mean": 0.5, "image_std": 0.5}  # which Ollama leaves unsaid

Sections = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
"""Settings of the whole model, of its tower, and of its image processor."""


@dataclass(frozen=True)
class Contents:
    """A projector's keys and tensors, and the config of the text model that it is to serve."""

    metadata: Metadata
    tensors: Mapping[str, Weight]
    text: Mapping[str, Any]

    @property
    def epsilon(self) -> float:
        return self.metadata.require("clip.vision.attention.layer_norm_epsilon", float)

    def size(self, name: str, default: int | None = None) -> int:
        key = f"clip.vision.{name}"
        value = self.metadata.require(key, int) if default is None else self.metadata.get_or(key, default)
        if not 0 < value < 2**31:
            raise self.metadata.file.error(f"{key} has an impossible value, {value}")
        return value

    def shape(self, module: str) -> tuple[int, ...]:
        if (name := f"{module}.weight") not in self.tensors:
            raise self.metadata.file.error(f"lacks tensor {name}")
        return self.tensors[name].shape


@dataclass(frozen=True)
class Kind:
    """A file is read as the first of `model_types`, and goes with a text model of one of `text_types`.

    `output` is the last matrix, with the axis that is as long as the text model is wide. Files of a kind that
    `may_swap` have long been written with `ffn_up` and `ffn_down` under each other's names. A file sets
    one of the keys of `activations`, which gives its `hidden_act`. Transforms get the tower's own settings.
    """

    model_types: tuple[str, ...]
    text_types: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    settings: Callable[[Contents], Sections]
    output: tuple[str, int]
    may_swap: bool = False
    activations: Mapping[str, str] = field(default_factory=lambda: {"clip.use_gelu": "gelu_pytorch_tanh"})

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


def _qwen(stored: Contents) -> Sections:
    tower = {
        "depth": stored.size("block_count"),
        "num_heads": stored.size("attention.head_count"),
        "spatial_merge_size": stored.size("spatial_merge_size", 2),
        "num_position_embeddings": (stored.size("image_size") // stored.size("patch_size")) ** 2,
    }
    least, most = stored.size("image_min_pixels", _QWEN_LEAST), stored.size("image_max_pixels", _QWEN_MOST)
    return {}, _widths(stored) | tower, _HALVES | {"min_pixels": least, "max_pixels": most}


def _widths(stored: Contents) -> dict[str, Any]:
    return {"hidden_size": stored.size("embedding_length"), "intermediate_size": stored.shape("v.blk.0.ffn_up")[0]}


def _transformer(stored: Contents) -> dict[str, Any]:
    sizes = {"num_hidden_layers": "block_count", "num_attention_heads": "attention.head_count"}
    return _widths(stored) | {name: stored.size(key) for name, key in sizes.items()}


def _siglip(stored: Contents) -> dict[str, Any]:
    return _transformer(stored) | {"image_size": stored.size("image_size"), "layer_norm_eps": stored.epsilon}


def _idefics3(stored: Contents) -> Sections:
    tile = stored.size("image_size")
    edge = stored.size("preproc_image_size", 4 * tile)  # older files lack it
    processor = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": tile}}
    return {"scale_factor": stored.size("projector.scale_factor")}, _siglip(stored), processor


def _gemma3(stored: Contents) -> Sections:
    edge = stored.size("image_size")
    side = edge // stored.size("patch_size") // stored.size("projector.scale_factor", 4)
    return {"mm_tokens_per_image": side**2}, _siglip(stored), _HALVES | {"size": {"height": edge, "width": edge}}


def _gemma4(stored: Contents, tower: dict[str, Any]) -> Sections:
    """No key says whether an image's tokens see one another. They do in the sizes with no per-layer embeddings."""
    attention = None if stored.text.get("hidden_size_per_layer_input") else "vision"
    tower |= {"pooling_kernel_size": stored.size("projector.scale_factor", 3), "rms_norm_eps": stored.epsilon}
    return {"text_config": {**stored.text, "use_bidirectional_attention": attention}}, tower, {"max_soft_tokens": 280}


def _gemma4_tower(stored: Contents) -> Sections:
    tower = {
        "num_key_value_heads": stored.size("attention.head_count"),
        "head_dim": stored.shape("v.blk.0.attn_q_norm")[0],
        "position_embedding_size": math.prod(stored.shape("v.position_embd")[1:-1]),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in stored.tensors,
        "standardize": "v.std_bias" in stored.tensors,
    }
    return _gemma4(stored, _transformer(stored) | tower)


def _gemma4_unified(stored: Contents) -> Sections:
    places = math.prod(stored.shape("v.position_embd")[1:-1])
    return _gemma4(stored, {"mm_embed_dim": stored.size("embedding_length"), "mm_posemb_size": places})


def _channels_first(tower: Config) -> Regrouping:
    return Regrouping((1, (tower.get("patch_size", 16) * tower.get("pooling_kernel_size", 3)) ** 2, 3, 1))


def _as_kernel(matrix: Floats) -> Floats:
    side = math.isqrt(matrix.shape[1] // 3)
    return matrix.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)


def _llama4(stored: Contents) -> Sections:
    tower = {
        "image_size": (tile := stored.size("image_size")),
        "pixel_shuffle_ratio": 1 / stored.size("projector.scale_factor"),
        "projector_input_dim": stored.shape("mm.model.mlp.1")[0],
        "projector_output_dim": stored.shape("mm.model.mlp.2")[0],
    }
    return {}, _transformer(stored) | tower, {"size": {"height": tile, "width": tile}}


def _pixtral(stored: Contents) -> Sections:
    tower = _transformer(stored)
    tower["head_dim"] = tower["hidden_size"] // tower["num_attention_heads"]
    config = {
        "spatial_merge_size": stored.size("spatial_merge_size"),  # which the first Pixtral, of 12B, lacks
        "multimodal_projector_bias": "mm.1.bias" in stored.tensors,
    }
    return config, tower, {"size": {"longest_edge": stored.size("image_size")}}


def _blocks(prefix: str, names: Mapping[str, str], *transforms: Transform) -> tuple[Tensor, ...]:
    return tuple(Tensor(f"{prefix}.{{}}.{ours}", f"v.blk.{{}}.{theirs}", transforms) for ours, theirs in names.items())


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
_ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_out"}
_GATED = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
_LLAMA4_BLOCK = {f"self_attn.{ours}": theirs for ours, theirs in _ATTENTION.items()}
_LLAMA4_BLOCK |= {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_PIXTRAL_TURNED = {"attention.q_proj": "attn_q", "attention.k_proj": "attn_k"}
_PIXTRAL_BLOCK = {f"feed_forward.{ours}": theirs for ours, theirs in _GATED.items()}
_PIXTRAL_BLOCK |= {
    "attention_norm": "ln1",
    "attention.v_proj": "attn_v",
    "attention.o_proj": "attn_out",
    "ffn_norm": "ln2",
}
_GEMMA4_LINEARS = {f"self_attn.{ours}": theirs for ours, theirs in _ATTENTION.items()}
_GEMMA4_LINEARS |= {f"mlp.{ours}": theirs for ours, theirs in _GATED.items()}
_GEMMA4_BLOCK = {f"{ours}.linear": theirs for ours, theirs in _GEMMA4_LINEARS.items()} | {
    "input_layernorm": "ln1",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_GEMMA4_BOUNDS = tuple(
    Tensor(f"vision_tower.encoder.layers.{{}}.{ours}.{bound}", f"v.blk.{{}}.{theirs}.{bound}", whole=True)
    for ours, theirs in _GEMMA4_LINEARS.items()
    for bound in ("input_min", "input_max", "output_min", "output_max")
)
_GEMMA4_TEXTS = ("gemma4_text", "gemma4_unified_text")
_GEMMA4_OUTPUT = Tensor("embed_vision.embedding_projection", "mm.input_projection")
_KERNEL = Values(_as_kernel, lambda kernel: kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1))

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
        ("mm.input_projection", -1),
        may_swap=True,
    ),
    "gemma4v": Kind(
        ("gemma4",),
        _GEMMA4_TEXTS,
        (
            Tensor("vision_tower.patch_embedder.input_proj", "v.patch_embd", (_KERNEL,)),
            Tensor("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight", whole=True),
            Tensor("vision_tower.std_bias", "v.std_bias", whole=True),
            Tensor("vision_tower.std_scale", "v.std_scale", whole=True),
            _GEMMA4_OUTPUT,
            *_blocks("vision_tower.encoder.layers", _GEMMA4_BLOCK),
            *_GEMMA4_BOUNDS,
        ),
        _gemma4_tower,
        ("mm.input_projection", 0),
        activations={},
    ),
    "gemma4uv": Kind(
        ("gemma4_unified",),
        _GEMMA4_TEXTS,
        (
            Tensor("vision_embedder.patch_ln1", "v.patch_norm.1", (Rows(_channels_first),)),
            Tensor(
                "vision_embedder.patch_dense.weight", "v.patch_embd.weight", (Columns(_channels_first),), whole=True
            ),
            Tensor("vision_embedder.patch_dense.bias", "v.patch_embd.bias", whole=True),
            Tensor("vision_embedder.patch_ln2", "v.patch_norm.2"),
            Tensor("vision_embedder.pos_embedding", "v.position_embd.weight", (SWAPPED_AXES,), whole=True),
            Tensor("vision_embedder.pos_norm", "v.patch_norm.3"),
            _GEMMA4_OUTPUT,
        ),
        _gemma4_unified,
        ("mm.input_projection", 0),
        activations={},
    ),
    "idefics3": Kind(
        ("idefics3", "smolvlm"),
        ("llama",),
        (*_siglip_tensors("vision_model"), Tensor("connector.modality_projection.proj", "mm.model.fc")),
        _idefics3,
        ("mm.model.fc", 0),
        may_swap=True,
    ),
    "llama4": Kind(
        ("llama4",),
        ("llama4_text",),
        (
            Tensor("vision_model.patch_embedding.linear", "v.patch_embd"),
            Tensor("vision_model.class_embedding", "v.class_embd", whole=True),
            Tensor("vision_model.positional_embedding_vlm", "v.position_embd.weight", whole=True),
            Tensor("vision_model.layernorm_pre", "v.pre_ln"),
            Tensor("vision_model.layernorm_post", "v.post_ln"),
            Tensor("vision_model.vision_adapter.mlp.fc1", "mm.model.mlp.1"),
            Tensor("vision_model.vision_adapter.mlp.fc2", "mm.model.mlp.2"),
            Tensor("multi_modal_projector.linear_1", "mm.model.fc"),
            *_blocks("vision_model.model.layers", _LLAMA4_BLOCK),
            # Converters that know Gemma 4 give this norm the name that it has there.
            *_blocks("vision_model.model.layers", {"post_attention_layernorm": "attn_post_norm"}),
        ),
        _llama4,
        ("mm.model.fc", 0),
        activations={"clip.use_gelu": "gelu"},
    ),
    "pixtral": Kind(
        ("mistral3",),
        ("llama", "ministral3"),
        (
            Tensor("vision_tower.patch_conv", "v.patch_embd"),
            Tensor("vision_tower.ln_pre", "v.pre_ln"),
            Tensor("multi_modal_projector.norm", "mm.input_norm"),
            Tensor("multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"),
            Tensor("multi_modal_projector.linear_1", "mm.1"),
            Tensor("multi_modal_projector.linear_2", "mm.2"),
            *_blocks("vision_tower.transformer.layers", _PIXTRAL_TURNED, rotary_pairs("num_attention_heads")),
            *_blocks("vision_tower.transformer.layers", _PIXTRAL_BLOCK),
        ),
        _pixtral,
        ("mm.2", 0),
        activations={"clip.use_gelu": "gelu", "clip.use_silu": "silu"},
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
        ("mm.2", 0),
    ),
}
