"""LFM2, 2.5 and 3 in GGUF, where a layer with no KV heads is a convolution."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.families.blocks import (
    DENSE,
    EXPERT_WIDTH,
    EXPERTS,
    KV_HEADS,
    LEADING_DENSE,
    LOCAL_THETA,
    ONLY_SIGMOID,
    UNSCALED_ROPE,
    WINDOW,
    WITH_SIGMOID,
    attention,
    ends,
    experts,
    head_norms,
    in_some_layers,
    layer,
    layers,
    router_bias,
    with_two_ropes,
)
from stoker.checkpoint.gguf.schema import SLIDING_LAYERS, Architecture, ModelFile, Setting
from stoker.checkpoint.gguf.transforms import SQUEEZED

_SETTINGS = (*in_some_layers(DENSE, KV_HEADS), Setting("conv_L_cache", "shortconv.l_cache", int))
_TENSORS = (
    *layers(attn_norm="operator_norm", ffn_norm="ffn_norm"),
    *layers("feed_forward.", ffn_gate="w1", ffn_up="w3", ffn_down="w2"),
    layer("conv.in_proj", "shortconv.in_proj"),
    layer("conv.conv.weight", "shortconv.conv.weight", SQUEEZED, whole=True),
    layer("conv.out_proj", "shortconv.out_proj"),
)


def _lfm2(file: ModelFile, config: dict[str, Any]) -> None:
    config["layer_types"] = ["full_attention" if heads else "conv" for heads in file.each_layer(KV_HEADS)]


def _lfm3(file: ModelFile, config: dict[str, Any]) -> None:
    with_two_ropes(file, config)
    config["layer_types"] = [
        "conv" if not heads else "sliding_attention" if slides else "full_attention"
        for heads, slides in zip(file.each_layer(KV_HEADS), file.each_layer(SLIDING_LAYERS), strict=True)
    ]
    config["use_sandwich_norm"] = file.has("blk.{}.post_ffw_norm.weight")


LFM2 = Architecture(
    "lfm2",
    _SETTINGS,
    (
        *ends("token_embd_norm"),
        *_TENSORS,
        *attention(output="out_proj"),
        *layers("self_attn.", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm"),
    ),
    implied=lambda _: {"block_auto_adjust_ff_dim": False},
    complete=_lfm2,
    refused_keys={WINDOW.key: (0,)},
)
LFM2_MOE = Architecture(
    "lfm2_moe",
    (*_SETTINGS, *EXPERTS, EXPERT_WIDTH, replace(LEADING_DENSE, name="num_dense_layers")),
    (*LFM2.tensors, *experts("feed_forward", "gate"), router_bias("feed_forward.expert_bias")),
    complete=_lfm2,
    fixed_keys=WITH_SIGMOID,
    refused_keys={**LFM2.refused_keys, **ONLY_SIGMOID},
)
LFM3 = Architecture(
    "lfm3",
    (*_SETTINGS, WINDOW, LOCAL_THETA),
    (
        *ends(),
        *_TENSORS,
        *attention(),
        *head_norms(),
        *layers(attn_gate="self_attn.g_proj", post_attention_norm="post_operator_norm", post_ffw_norm="post_ffn_norm"),
    ),
    complete=_lfm3,
    refused_keys=UNSCALED_ROPE,
    other_keys=(SLIDING_LAYERS,),
)
