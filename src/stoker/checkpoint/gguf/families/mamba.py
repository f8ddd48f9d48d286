"""Granite, and the hybrids of Mamba2, in GGUF. A layer with no KV heads has no attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.families.blocks import (
    BALANCED,
    DECODER,
    EXPERTS,
    KV_HEADS,
    MLP_WIDTH,
    ONLY_SIGMOID,
    Tensors,
    attention,
    decoder,
    ends,
    experts,
    in_some_layers,
    layer,
    layers,
    router_bias,
    shared_expert,
)
from stoker.checkpoint.gguf.schema import Architecture, Cut, ModelFile, Setting
from stoker.checkpoint.gguf.transforms import NEGATED_EXP, SQUEEZED, Folded, rotary_pairs

ROPE_SWITCH = "rope.scaling.finetuned"
MULTIPLIERS = (
    Setting("attention_multiplier", "attention.scale", float, lambda c: c["head_dim"] ** -0.5),
    Setting("embedding_multiplier", "embedding_scale", float, lambda _: 1.0),
    Setting("residual_multiplier", "residual_scale", float, lambda _: 1.0),
    Setting("logits_scaling", "logit_scale", float, lambda _: 1.0),
)
_MAMBA = (
    *in_some_layers(DECODER, KV_HEADS),
    Setting("mamba_d_conv", "ssm.conv_kernel", int),
    Setting("mamba_d_state", "ssm.state_size", int),
    Setting("mamba_n_groups", "ssm.group_count", int),
    Setting("mamba_n_heads", "ssm.time_step_rank", int),
    Setting("mamba_d_head", "ssm.inner_size", int, times="mamba_n_heads"),
)
_SHARED_WIDTH = Setting("shared_intermediate_size", "expert_shared_feed_forward_length", int)
_UNGATED = ("up", "down")


def _mamba(module: str) -> Tensors:
    return (
        *layers(f"{module}.", ssm_in="in_proj", ssm_out="out_proj"),
        layer(f"{module}.conv1d.weight", "ssm_conv1d.weight", SQUEEZED, whole=True),
        layer(f"{module}.conv1d.bias", "ssm_conv1d.bias", whole=True, bias_flag="mamba_conv_bias"),
        layer(f"{module}.dt_bias", "ssm_dt.bias", whole=True),
        layer(f"{module}.A_log", "ssm_a", NEGATED_EXP, Folded("mamba_n_heads"), whole=True),
        layer(f"{module}.D", "ssm_d", Folded("mamba_n_heads"), whole=True),
        layer(f"{module}.norm", "ssm_norm", Folded("mamba_n_groups")),
    )


def _shared_mlp(ending: str) -> Tensors:
    def half(index: int) -> Cut:
        return Cut("input_linear", lambda _, count: np.arange(index * count // 2, (index + 1) * count // 2))

    return (
        layer("shared_mlp.gate_proj", f"ffn_gate{ending}", cut=half(0)),
        layer("shared_mlp.up_proj", f"ffn_up{ending}", cut=half(1)),
        layer("shared_mlp.down_proj", f"ffn_down{ending}", cut=Cut("output_linear", lambda _, count: np.arange(count))),
    )


def _granite(file: ModelFile, config: dict[str, Any]) -> None:
    config["layer_types"] = ["attention" if heads else "mamba" for heads in file.each_layer(KV_HEADS)]
    config["position_embedding_type"] = "rope" if file.get_or(ROPE_SWITCH, True) else "nope"
    config["mamba_expand"] = config["mamba_n_heads"] * config["mamba_d_head"] // config["hidden_size"]
    config.setdefault("num_local_experts", 0)


def _nemotron(file: ModelFile, config: dict[str, Any]) -> None:
    feed_forward = "moe" if "n_routed_experts" in config else "mlp"
    config["layers_block_type"] = [
        feed_forward if width else "attention" if heads else "mamba"
        for heads, width in zip(file.each_layer(KV_HEADS), file.each_layer(MLP_WIDTH.key), strict=True)
    ]
    config["moe_latent_size"] = config.get("moe_latent_size") or None
    # Ollama's converter omits the switch, and does not interleave. Without rope, that matters only to an adapter.
    if f"{file.prefix}.{ROPE_SWITCH}" not in file.metadata.values:
        for ending, heads in ((".attn_q.weight", "num_attention_heads"), (".attn_k.weight", "num_key_value_heads")):
            for name, weight in file.tensors.items():
                if name.endswith(ending) and weight.shape[:-1] == (config[heads] * (config["head_dim"] // 2 * 2),):
                    file.tensors[name] = rotary_pairs(heads).to_gguf(weight, config)


_GRANITE = (*decoder(), *attention(interleaved=True), *_mamba("mamba"))
GRANITE_HYBRID = Architecture(
    "granitemoehybrid",
    (*_MAMBA, *MULTIPLIERS, replace(_SHARED_WIDTH, key=MLP_WIDTH.key)),
    (*_GRANITE, *_shared_mlp("")),
    complete=_granite,
    other_keys=(ROPE_SWITCH,),
    with_experts=Architecture(
        "granitemoehybrid",
        (*_MAMBA, *MULTIPLIERS, *EXPERTS, MLP_WIDTH, _SHARED_WIDTH),
        (*_GRANITE, *_shared_mlp("_shexp"), *experts("block_sparse_moe", "router.layer")),
        complete=_granite,
        other_keys=(ROPE_SWITCH,),
    ),
)

_NEMOTRON = (*ends(), layer("norm", "attn_norm"), *attention("mixer", interleaved=True), *_mamba("mixer"))
NEMOTRON_H = Architecture(
    "nemotron_h",
    (*_MAMBA, replace(MLP_WIDTH, in_some_layers=True)),
    (*_NEMOTRON, layer("mixer.up_proj", "ffn_up", bias_flag="mlp_bias"), layer("mixer.down_proj", "ffn_down")),
    complete=_nemotron,
    fixed_keys={ROPE_SWITCH: False},
)
NEMOTRON_H_MOE = replace(
    NEMOTRON_H,
    settings=(
        *_MAMBA,
        *BALANCED,
        replace(_SHARED_WIDTH, name="moe_shared_expert_intermediate_size"),
        Setting("moe_latent_size", "moe_latent_size", int, lambda _: 0, may_be_zero=True),
    ),
    tensors=(
        *_NEMOTRON,
        *experts("mixer", "gate", _UNGATED),
        *shared_expert("mixer.shared_experts", _UNGATED),
        *layers("mixer.", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
        router_bias("mixer.gate.e_score_correction_bias"),
    ),
    refused_keys=ONLY_SIGMOID,
    other_keys=(MLP_WIDTH.key,),
)
