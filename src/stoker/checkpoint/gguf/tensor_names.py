"""What GGUF calls the tensors of each block."""

from stoker.checkpoint.gguf.schema import Tensor
from stoker.checkpoint.gguf.transforms import (
    NEGATED_EXP,
    SQUEEZED,
    Columns,
    Rows,
    Transform,
    rotary_pairs,
    value_heads,
)

Tensors = tuple[Tensor, ...]

_PARTS = ("gate", "up", "down")


def layer(
    name: str, gguf_name: str, *transforms: Transform, bias_flag: str | None = None, whole: bool = False
) -> Tensor:
    return Tensor(f"model.layers.{{}}.{name}", f"blk.{{}}.{gguf_name}", transforms, bias_flag, whole)


def decoder(second_norm: str = "ffn_norm", *norm_transforms: Transform) -> Tensors:
    return (
        Tensor("model.embed_tokens", "token_embd"),
        Tensor("model.norm", "output_norm", norm_transforms),
        Tensor("lm_head", "output"),
        layer("input_layernorm", "attn_norm", *norm_transforms),
        layer("post_attention_layernorm", second_norm, *norm_transforms),
    )


def attention(*, interleaved: bool = False) -> Tensors:
    queries = [rotary_pairs("num_attention_heads")] if interleaved else []
    keys = [rotary_pairs("num_key_value_heads")] if interleaved else []
    return (
        layer("self_attn.q_proj", "attn_q", *queries, bias_flag="attention_bias"),
        layer("self_attn.k_proj", "attn_k", *keys),
        layer("self_attn.v_proj", "attn_v"),
        layer("self_attn.o_proj", "attn_output"),
    )


def head_norms(*transforms: Transform) -> Tensors:
    return tuple(layer(f"self_attn.{each}_norm", f"attn_{each}_norm", *transforms) for each in "qk")


def mlp(module: str = "mlp") -> Tensors:
    return (
        layer(f"{module}.gate_proj", "ffn_gate", bias_flag="mlp_bias"),
        layer(f"{module}.up_proj", "ffn_up"),
        layer(f"{module}.down_proj", "ffn_down"),
    )


def experts(module: str, router: str) -> Tensors:
    """Stacks of experts keep no `.weight`, as with transformers' own stacked parameters."""
    stacks = (layer(f"{module}.experts.{part}_proj", f"ffn_{part}_exps.weight", whole=True) for part in _PARTS)
    return layer(f"{module}.{router}", "ffn_gate_inp"), *stacks


def shared_expert(module: str) -> Tensors:
    return tuple(layer(f"{module}.shared_expert.{part}_proj", f"ffn_{part}_shexp") for part in _PARTS)


EXPERT_BIASES = tuple(layer(f"mlp.experts.{part}_proj_bias", f"ffn_{part}_exps.bias", whole=True) for part in _PARTS)
FUSED_EXPERTS = layer("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight", whole=True)

_HEADS, _CHANNELS = Rows(value_heads(wide=False)), Rows(value_heads(wide=True, after_keys=True))
DELTA_NET = (
    layer("linear_attn.in_proj_qkv", "attn_qkv", _CHANNELS),
    layer("linear_attn.in_proj_z", "attn_gate", Rows(value_heads(wide=True))),
    layer("linear_attn.in_proj_a", "ssm_alpha", _HEADS),
    layer("linear_attn.in_proj_b", "ssm_beta", _HEADS),
    layer("linear_attn.conv1d", "ssm_conv1d", SQUEEZED, _CHANNELS),
    layer("linear_attn.A_log", "ssm_a", NEGATED_EXP, _HEADS, whole=True),
    layer("linear_attn.dt_bias", "ssm_dt.bias", _HEADS, whole=True),
    layer("linear_attn.norm", "ssm_norm"),
    layer("linear_attn.out_proj", "ssm_out", Columns(value_heads(wide=True))),
)
