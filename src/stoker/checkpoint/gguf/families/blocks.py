"""The settings and tensors that architectures share."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.schema import Cut, ModelFile, Setting, Tensor
from stoker.checkpoint.gguf.transforms import Transform, rotary_pairs

Tensors = tuple[Tensor, ...]
PARTS = ("gate", "up", "down")
STILL = 1e30  # the divisor of a pair that rope does not turn
SIGMOID_GATING = 2

DECODER = (
    Setting("num_hidden_layers", "block_count", int),
    Setting("max_position_embeddings", "context_length", int),
    Setting("hidden_size", "embedding_length", int),
    Setting("num_attention_heads", "attention.head_count", int),
    Setting("num_key_value_heads", "attention.head_count_kv", int, lambda c: c["num_attention_heads"]),
    Setting("head_dim", "attention.key_length", int, lambda c: c["hidden_size"] // c["num_attention_heads"]),
    Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", float),
    Setting("rope_theta", "rope.freq_base", float, lambda _: 10000.0),
)
MLP_WIDTH = Setting("intermediate_size", "feed_forward_length", int)
DENSE = (*DECODER, MLP_WIDTH)
EXPERTS = (
    Setting("num_local_experts", "expert_count", int),
    Setting("num_experts_per_tok", "expert_used_count", int),
)
EXPERT_WIDTH = Setting("moe_intermediate_size", "expert_feed_forward_length", int)
WINDOW = Setting("sliding_window", "attention.sliding_window", int)
LOCAL_THETA = Setting("rope_local_base_freq", "rope.freq_base_swa", float, lambda _: 10000.0)
SOFTCAP = Setting("final_logit_softcapping", "final_logit_softcapping", float, lambda _: 30.0, may_be_zero=True)
SIGMOID_EXPERTS = (
    Setting("n_routed_experts", "expert_count", int),
    EXPERTS[1],
    EXPERT_WIDTH,
    Setting("routed_scaling_factor", "expert_weights_scale", float, lambda _: 1.0),
)
BALANCED = (
    *SIGMOID_EXPERTS,
    Setting("n_shared_experts", "expert_shared_count", int, lambda _: 1),
    Setting("n_group", "expert_group_count", int, lambda _: 1),
    Setting("topk_group", "expert_group_used_count", int, lambda _: 1),
    Setting("norm_topk_prob", "expert_weights_norm", bool, lambda _: False, may_be_zero=True),
)
LEADING_DENSE = Setting("first_k_dense_replace", "leading_dense_block_count", int, lambda _: 0, may_be_zero=True)

KV_HEADS = "attention.head_count_kv"
WITH_SIGMOID = {"expert_gating_func": SIGMOID_GATING}
ONLY_SIGMOID = {"expert_gating_func": (0, SIGMOID_GATING)}
UNSCALED_ROPE = dict.fromkeys(("rope.scaling.factor", "rope.scale_linear"), (0, 1))


def in_some_layers(settings: tuple[Setting, ...], *keys: str) -> tuple[Setting, ...]:
    return tuple(replace(each, in_some_layers=True) if each.key in keys else each for each in settings)


def layer(
    name: str,
    gguf_name: str,
    *transforms: Transform,
    bias_flag: str | None = None,
    whole: bool = False,
    cut: Cut | None = None,
) -> Tensor:
    return Tensor(f"model.layers.{{}}.{name}", f"blk.{{}}.{gguf_name}", transforms, bias_flag, whole, cut)


def layers(module: str = "", **names: str) -> Tensors:
    """By GGUF's names, those that it stores unchanged."""
    return tuple(layer(module + name, gguf_name) for gguf_name, name in names.items())


def ends(final_norm: str = "output_norm", *norm_transforms: Transform) -> Tensors:
    return (
        Tensor("model.embed_tokens", "token_embd"),
        Tensor("model.norm", final_norm, norm_transforms),
        Tensor("lm_head", "output"),
    )


def decoder(second_norm: str = "ffn_norm", *norm_transforms: Transform) -> Tensors:
    return (
        *ends("output_norm", *norm_transforms),
        layer("input_layernorm", "attn_norm", *norm_transforms),
        layer("post_attention_layernorm", second_norm, *norm_transforms),
    )


def sandwich_norms(*transforms: Transform) -> Tensors:
    return (
        layer("input_layernorm", "attn_norm", *transforms),
        layer("post_attention_layernorm", "post_attention_norm", *transforms),
        layer("pre_feedforward_layernorm", "ffn_norm", *transforms),
        layer("post_feedforward_layernorm", "post_ffw_norm", *transforms),
    )


def attention(module: str = "self_attn", output: str = "o_proj", *, interleaved: bool = False) -> Tensors:
    queries = [rotary_pairs("num_attention_heads")] if interleaved else []
    keys = [rotary_pairs("num_key_value_heads")] if interleaved else []
    return (
        layer(f"{module}.q_proj", "attn_q", *queries, bias_flag="attention_bias"),
        layer(f"{module}.k_proj", "attn_k", *keys),
        layer(f"{module}.v_proj", "attn_v"),
        layer(f"{module}.{output}", "attn_output"),
    )


def head_norms(*transforms: Transform) -> Tensors:
    return tuple(layer(f"self_attn.{each}_norm", f"attn_{each}_norm", *transforms) for each in "qk")


def mlp(module: str = "mlp") -> Tensors:
    return (
        layer(f"{module}.gate_proj", "ffn_gate", bias_flag="mlp_bias"),
        layer(f"{module}.up_proj", "ffn_up"),
        layer(f"{module}.down_proj", "ffn_down"),
    )


def experts(module: str, router: str, parts: tuple[str, ...] = PARTS) -> Tensors:
    """Stacks of experts keep no `.weight`, as with transformers' own stacked parameters."""
    stacks = (layer(f"{module}.experts.{part}_proj", f"ffn_{part}_exps.weight", whole=True) for part in parts)
    return layer(f"{module}.{router}", "ffn_gate_inp"), *stacks


def fused_experts(module: str = "mlp.experts") -> Tensor:
    return layer(f"{module}.gate_up_proj", "ffn_gate_up_exps.weight", whole=True)


def shared_expert(module: str, parts: tuple[str, ...] = PARTS) -> Tensors:
    return tuple(layer(f"{module}.{part}_proj", f"ffn_{part}_shexp") for part in parts)


def router_bias(name: str) -> Tensor:
    return layer(name, "exp_probs_b.bias", whole=True)


def with_two_ropes(file: ModelFile, config: dict[str, Any], sliding_share: float = 1.0) -> None:
    """Only full layers take the stored divisors, with which GGUF spells `proportional` rope."""
    if (divisors := config.pop("rope_frequency_divisors", None)) is None:
        raise file.metadata.file.error("lacks tensor rope_freqs.weight")
    full = {"rope_theta": config["rope_theta"], "rope_frequency_divisors": divisors}
    turning = divisors.count(1)
    if config["partial_rotary_factor"] == 1 and np.allclose(divisors[turning:], STILL):
        share = min(1.0, np.nextafter(turning / len(divisors), 2).item())  # which is later rounded down
        full = {"rope_theta": config["rope_theta"], "rope_type": "proportional", "partial_rotary_factor": share}
    sliding = {"rope_theta": config.pop(LOCAL_THETA.name), "partial_rotary_factor": sliding_share}
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
