"""What each GGUF architecture calls Hugging Face's settings and tensors. The table reads both ways."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf import tensor_names as names
from stoker.checkpoint.gguf.schema import Architecture, Setting
from stoker.checkpoint.gguf.transforms import PLUS_ONE, Config, Values

_DECODER = (
    Setting("num_hidden_layers", "block_count", int),
    Setting("max_position_embeddings", "context_length", int),
    Setting("hidden_size", "embedding_length", int),
    Setting("num_attention_heads", "attention.head_count", int),
    Setting("num_key_value_heads", "attention.head_count_kv", int, lambda c: c["num_attention_heads"]),
    Setting("head_dim", "attention.key_length", int, lambda c: c["hidden_size"] // c["num_attention_heads"]),
    Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", float),
    Setting("rope_theta", "rope.freq_base", float, lambda _: 10000.0),
)
_DENSE = (*_DECODER, Setting("intermediate_size", "feed_forward_length", int))
_EXPERTS = (
    Setting("num_local_experts", "expert_count", int),
    Setting("num_experts_per_tok", "expert_used_count", int),
)
_EXPERT_WIDTH = Setting("intermediate_size", "expert_feed_forward_length", int)
_QWEN_EXPERTS = (*_EXPERTS, replace(_EXPERT_WIDTH, name="moe_intermediate_size"))
_WINDOW = Setting("sliding_window", "attention.sliding_window", int)
_GRANITE = (
    *_DENSE,
    Setting("attention_multiplier", "attention.scale", float, lambda c: c["head_dim"] ** -0.5),
    Setting("embedding_multiplier", "embedding_scale", float, lambda _: 1.0),
    Setting("residual_multiplier", "residual_scale", float, lambda _: 1.0),
    Setting("logits_scaling", "logit_scale", float, lambda _: 1.0),
)
_DELTA_NET = (
    Setting("full_attention_interval", "full_attention_interval", int, lambda _: 4),
    Setting("linear_conv_kernel_dim", "ssm.conv_kernel", int),
    Setting("linear_key_head_dim", "ssm.state_size", int),
    Setting("linear_num_key_heads", "ssm.group_count", int),
    Setting("linear_num_value_heads", "ssm.time_step_rank", int),
    Setting("linear_value_head_dim", "ssm.inner_size", int, times="linear_num_value_heads"),
)

_LLAMA = names.decoder() + names.attention(interleaved=True)
_QWEN3 = names.decoder() + names.attention() + names.head_norms()
_OFFSET_NORMS = names.decoder("post_attention_norm", PLUS_ONE) + names.attention() + names.head_norms(PLUS_ONE)
_ROPE_AXES = {"rope.dimension_sections": [11, 11, 10, 0]}
_WITHOUT_ROPE = {"rope.scaling.finetuned": (True,)}  # Granite's switch for rope
_ONE_ROW = Values(lambda matrix: matrix.ravel(), lambda row: row.reshape(1, -1))


def _gemma3(config: Config) -> dict[str, Any]:
    """llama.cpp knows the 27B, whose attention is scaled differently, by its depth."""
    is_27b = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        _DENSE,
        _LLAMA + names.mlp(),
        with_experts=Architecture("mixtral", _DENSE + _EXPERTS, _LLAMA + names.experts("block_sparse_moe", "gate")),
        also_stores=("mistral", "ministral"),
    ),
    "mistral3": Architecture("ministral3", _DENSE, _LLAMA + names.mlp()),
    "granite": Architecture("granite", _GRANITE, _LLAMA + names.mlp(), refused_keys=_WITHOUT_ROPE),
    "granitemoe": Architecture(
        "granitemoe",
        _GRANITE + _EXPERTS,
        _LLAMA + names.experts("block_sparse_moe", "router.layer"),
        refused_keys=_WITHOUT_ROPE,
    ),
    "qwen2": Architecture("qwen2", _DENSE, names.decoder() + names.attention() + names.mlp()),
    "qwen3": Architecture("qwen3", _DENSE, _QWEN3 + names.mlp()),
    "qwen3moe": Architecture(
        "qwen3_moe",
        _DECODER + _QWEN_EXPERTS,
        _QWEN3 + names.experts("mlp", "gate"),
        implied=lambda _: {"norm_topk_prob": True},
    ),
    "qwen35": Architecture(
        "qwen3_5_text", _DENSE + _DELTA_NET, _OFFSET_NORMS + names.DELTA_NET + names.mlp(), fixed_keys=_ROPE_AXES
    ),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text",
        (
            *_DECODER,
            *_DELTA_NET,
            *_QWEN_EXPERTS,
            Setting("shared_expert_intermediate_size", "expert_shared_feed_forward_length", int),
        ),
        (
            *_OFFSET_NORMS,
            *names.DELTA_NET,
            *names.experts("mlp", "gate"),
            *names.shared_expert("mlp"),
            names.FUSED_EXPERTS,
            names.layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp", _ONE_ROW),
        ),
        fixed_keys=_ROPE_AXES,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        (
            *_DENSE,
            _WINDOW,
            Setting("sliding_window_pattern", "attention.sliding_window_pattern", int, lambda _: 6),
            Setting("rope_local_base_freq", "rope.freq_base_swa", float, lambda _: 10000.0),
        ),
        (
            *_OFFSET_NORMS,
            *names.mlp(),
            names.layer("pre_feedforward_layernorm", "ffn_norm", PLUS_ONE),
            names.layer("post_feedforward_layernorm", "post_ffw_norm", PLUS_ONE),
        ),
        implied=_gemma3,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        (*_DECODER, *_EXPERTS, _EXPERT_WIDTH, _WINDOW),
        (
            *names.decoder("post_attention_norm"),
            *names.attention(),
            *names.experts("mlp", "router"),
            *names.EXPERT_BIASES,
            names.layer("self_attn.sinks", "attn_sinks.weight", whole=True),
        ),
        implied=lambda _: {"swiglu_limit": 7.0},
        refused_keys={"attention.sliding_window_pattern": (2,), "rope.freq_base_swa": (150000,)},
    ),
    "llama4": Architecture(
        "llama4_text",
        (
            *_DECODER,
            *_EXPERTS,
            _EXPERT_WIDTH,
            Setting("intermediate_size_mlp", "feed_forward_length", int),
            Setting("interleave_moe_layer_step", "interleave_moe_layer_step", int),
        ),
        (
            *names.decoder(),
            *names.attention(),
            *names.mlp("feed_forward"),
            *names.experts("feed_forward", "router"),
            *names.shared_expert("feed_forward"),
        ),
        # llama.cpp knows Maverick, which does not normalise queries and keys, by its number of experts.
        implied=lambda c: {
            "use_qk_norm": c["num_local_experts"] != 128,
            "attention_chunk_size": 8192,
            "no_rope_layer_interval": 4,
            "floor_scale": 8192,
            "attn_scale": 0.1,
        },
        refused_keys={
            "attention.sliding_window": (),
            "attention.sliding_window_pattern": (4,),
            "rope.freq_base_swa": (500000,),
        },
    ),
}


def architecture_for(model_type: str) -> tuple[str, Architecture] | None:
    """The GGUF architecture that stores a text model of this type, and its name."""
    for name, plain in ARCHITECTURES.items():
        for architecture in filter(None, (plain, plain.with_experts)):
            if model_type in (architecture.model_type, *architecture.also_stores):
                return name, architecture
    return None
