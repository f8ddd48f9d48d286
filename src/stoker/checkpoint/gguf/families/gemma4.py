"""Gemma 4 in GGUF. The usual keys describe its full layers, and those that end in `_swa` its sliding ones."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.families.blocks import (
    DECODER,
    EXPERT_WIDTH,
    EXPERTS,
    KV_HEADS,
    LOCAL_THETA,
    MLP_WIDTH,
    PARTS,
    SOFTCAP,
    UNSCALED_ROPE,
    WINDOW,
    attention,
    ends,
    fused_experts,
    head_norms,
    layer,
    layers,
    mlp,
    sandwich_norms,
    with_two_ropes,
)
from stoker.checkpoint.gguf.schema import SLIDING_LAYERS, TABLE, Architecture, ModelFile, Setting, Tensor

SLIDING_HEAD, SLIDING_ROPE = "attention.key_length_swa", "rope.dimension_count_swa"
UNIFIED = "stoker.unified"  # llama.cpp has no key for it, so its files of the 12B are known by their width


def _complete(file: ModelFile, config: dict[str, Any]) -> None:
    slides, size = file.each_layer(SLIDING_LAYERS), file.size(SLIDING_HEAD)
    if slides[-1]:
        raise file.error(SLIDING_LAYERS, "must end with a full layer")
    with_two_ropes(file, config, file.size(SLIDING_ROPE, size) / size)
    if file.get_or(UNIFIED, config["hidden_size"] == 3840):  # its full layers treat images in another way
        config["model_type"] = "gemma4_unified_text"
    widths, heads, table = file.each_layer(MLP_WIDTH.key), file.each_layer(KV_HEADS), file.tensors.get(TABLE)
    config |= {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "per_layer_config": {
            str(index): {"head_dim": size if each else config["head_dim"], "num_key_value_heads": heads[index]}
            for index, each in enumerate(slides)
        },
        "head_dim": size,
        "num_key_value_heads": heads[0],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": f"blk.{slides.index(0)}.attn_v.weight" not in file.tensors,
        "vocab_size_per_layer_input": table and table.rows,
    }


_DENSE = Architecture(
    "gemma4_text",
    (
        *(each for each in DECODER if each.key != KV_HEADS),
        WINDOW,
        LOCAL_THETA,
        SOFTCAP,
        Setting("num_kv_shared_layers", "attention.shared_kv_layers", int, lambda _: 0, may_be_zero=True),
        Setting("hidden_size_per_layer_input", "embedding_length_per_layer_input", int, lambda _: 0, may_be_zero=True),
    ),
    (
        *ends(),
        *sandwich_norms(),
        *attention(),
        *head_norms(),
        *mlp(),
        *layers(inp_gate="per_layer_input_gate", proj="per_layer_projection", post_norm="post_per_layer_input_norm"),
        layer("layer_scalar", "layer_output_scale.weight", whole=True),
        Tensor("model.embed_tokens_per_layer.weight", TABLE, whole=True),
        Tensor("model.per_layer_model_projection", "per_layer_model_proj"),
        Tensor("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ),
    complete=_complete,
    refused_keys=UNSCALED_ROPE,
    also_stores=("gemma4_unified_text",),
    other_keys=(KV_HEADS, MLP_WIDTH.key, SLIDING_LAYERS, SLIDING_HEAD, SLIDING_ROPE, UNIFIED),
)
_MIXTURE = (
    *layers(
        ffn_gate_inp="router.proj",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
    *(layer(f"experts.{part}_proj", f"ffn_{part}_exps.weight", whole=True) for part in PARTS),
    fused_experts("experts"),
    layer("router.scale", "ffn_gate_inp.scale", whole=True),
    layer("router.per_expert_scale", "ffn_down_exps.scale", whole=True),
)
GEMMA4 = replace(
    _DENSE,
    with_experts=replace(
        _DENSE,
        settings=(
            *_DENSE.settings,
            replace(EXPERTS[0], name="num_experts"),
            replace(EXPERTS[1], name="top_k_experts"),
            EXPERT_WIDTH,
        ),
        tensors=_DENSE.tensors + _MIXTURE,
        implied=lambda _: {"enable_moe_block": True},
    ),
)
