"""What each GGUF architecture calls Hugging Face's settings and tensors. The table reads both ways."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A positive number: `name` in config.json, and `key` after the architecture's prefix in GGUF.

    `default` gives llama.cpp's value for an absent key, from the settings listed earlier. Without one it is required.
    """

    name: str
    key: str
    kind: type[int] | type[float]
    default: Callable[[Mapping[str, Any]], float] | None = None


@dataclass(frozen=True)
class Tensor:
    """Names without `.weight` or `.bias`; `{}` stands for the layer.

    `rotary_heads` names the head count of a tensor whose rotary halves GGUF stores interleaved.
    `bias_flag` names the setting that says whether it has a bias.
    """

    name: str
    gguf_name: str
    rotary_heads: str | None = None
    bias_flag: str | None = None


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: tuple[Setting, ...]
    tensors: tuple[Tensor, ...]
    constants: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})


def _layer(name: str, gguf_name: str, **options: str) -> Tensor:
    return Tensor(f"model.layers.{{}}.{name}", f"blk.{{}}.{gguf_name}", **options)


_DECODER_SETTINGS = (
    Setting("num_hidden_layers", "block_count", int),
    Setting("max_position_embeddings", "context_length", int),
    Setting("hidden_size", "embedding_length", int),
    Setting("intermediate_size", "feed_forward_length", int),
    Setting("num_attention_heads", "attention.head_count", int),
    Setting("num_key_value_heads", "attention.head_count_kv", int, lambda c: c["num_attention_heads"]),
    Setting("head_dim", "attention.key_length", int, lambda c: c["hidden_size"] // c["num_attention_heads"]),
    Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", float),
    Setting("rope_theta", "rope.freq_base", float, lambda _: 10000.0),
)
_GRANITE_SETTINGS = (
    Setting("attention_multiplier", "attention.scale", float, lambda c: c["head_dim"] ** -0.5),
    Setting("embedding_multiplier", "embedding_scale", float, lambda _: 1.0),
    Setting("residual_multiplier", "residual_scale", float, lambda _: 1.0),
    Setting("logits_scaling", "logit_scale", float, lambda _: 1.0),
)
_EXPERT_SETTINGS = (
    Setting("num_local_experts", "expert_count", int),
    Setting("num_experts_per_tok", "expert_used_count", int),
)

_DECODER = (
    Tensor("model.embed_tokens", "token_embd"),
    Tensor("model.norm", "output_norm"),
    Tensor("lm_head", "output"),
    _layer("input_layernorm", "attn_norm"),
    _layer("post_attention_layernorm", "ffn_norm"),
)
_INTERLEAVED_ATTENTION = (
    _layer("self_attn.q_proj", "attn_q", rotary_heads="num_attention_heads", bias_flag="attention_bias"),
    _layer("self_attn.k_proj", "attn_k", rotary_heads="num_key_value_heads"),
    _layer("self_attn.v_proj", "attn_v"),
    _layer("self_attn.o_proj", "attn_output"),
)
_GATED_MLP = (
    _layer("mlp.gate_proj", "ffn_gate", bias_flag="mlp_bias"),
    _layer("mlp.up_proj", "ffn_up"),
    _layer("mlp.down_proj", "ffn_down"),
)
# Stacks of experts keep no `.weight`, as with transformers' own stacked parameters.
_GRANITE_EXPERTS = (
    _layer("block_sparse_moe.router.layer", "ffn_gate_inp"),
    _layer("block_sparse_moe.experts.gate_proj", "ffn_gate_exps.weight"),
    _layer("block_sparse_moe.experts.up_proj", "ffn_up_exps.weight"),
    _layer("block_sparse_moe.experts.down_proj", "ffn_down_exps.weight"),
)

ARCHITECTURES = {
    "llama": Architecture("llama", _DECODER_SETTINGS, _DECODER + _INTERLEAVED_ATTENTION + _GATED_MLP),
    "granite": Architecture(
        "granite", _DECODER_SETTINGS + _GRANITE_SETTINGS, _DECODER + _INTERLEAVED_ATTENTION + _GATED_MLP
    ),
    "granitemoe": Architecture(
        "granitemoe",
        _DECODER_SETTINGS + _GRANITE_SETTINGS + _EXPERT_SETTINGS,
        _DECODER + _INTERLEAVED_ATTENTION + _GRANITE_EXPERTS,
    ),
}
