"""What each GGUF architecture calls Hugging Face's settings and tensors. The table reads both ways."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.schema import Architecture, Setting, Tensor
from stoker.checkpoint.gguf.transforms import (
    NEGATED_EXP,
    PLUS_ONE,
    SQUEEZED,
    Columns,
    Config,
    Rows,
    Transform,
    Values,
    rotary_pairs,
    value_heads,
)

Tensors = tuple[Tensor, ...]
_PARTS = ("gate", "up", "down")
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
_ROPE_AXES = {"rope.dimension_sections": [11, 11, 10, 0]}
_WITHOUT_ROPE = {"rope.scaling.finetuned": (True,)}  # Granite's switch for rope
_ONE_ROW = Values(lambda matrix: matrix.ravel(), lambda row: row.reshape(1, -1))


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

_LLAMA = decoder() + attention(interleaved=True)
_QWEN3 = decoder() + attention() + head_norms()
_OFFSET_NORMS = decoder("post_attention_norm", PLUS_ONE) + attention() + head_norms(PLUS_ONE)


def _gemma3(config: Config) -> dict[str, Any]:
    """llama.cpp knows the 27B, whose attention is scaled differently, by its depth."""
    is_27b = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        _DENSE,
        _LLAMA + mlp(),
        with_experts=Architecture("mixtral", _DENSE + _EXPERTS, _LLAMA + experts("block_sparse_moe", "gate")),
        also_stores=("mistral", "ministral"),
    ),
    "mistral3": Architecture("ministral3", _DENSE, _LLAMA + mlp()),
    "granite": Architecture("granite", _GRANITE, _LLAMA + mlp(), refused_keys=_WITHOUT_ROPE),
    "granitemoe": Architecture(
        "granitemoe",
        _GRANITE + _EXPERTS,
        _LLAMA + experts("block_sparse_moe", "router.layer"),
        refused_keys=_WITHOUT_ROPE,
    ),
    "qwen2": Architecture("qwen2", _DENSE, decoder() + attention() + mlp()),
    "qwen3": Architecture("qwen3", _DENSE, _QWEN3 + mlp()),
    "qwen3moe": Architecture(
        "qwen3_moe",
        _DECODER + _QWEN_EXPERTS,
        _QWEN3 + experts("mlp", "gate"),
        implied=lambda _: {"norm_topk_prob": True},
    ),
    "qwen35": Architecture(
        "qwen3_5_text", _DENSE + _DELTA_NET, _OFFSET_NORMS + DELTA_NET + mlp(), fixed_keys=_ROPE_AXES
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
            *DELTA_NET,
            *experts("mlp", "gate"),
            *shared_expert("mlp"),
            FUSED_EXPERTS,
            layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp", _ONE_ROW),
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
            *mlp(),
            layer("pre_feedforward_layernorm", "ffn_norm", PLUS_ONE),
            layer("post_feedforward_layernorm", "post_ffw_norm", PLUS_ONE),
        ),
        implied=_gemma3,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        (*_DECODER, *_EXPERTS, _EXPERT_WIDTH, _WINDOW),
        (
            *decoder("post_attention_norm"),
            *attention(),
            *experts("mlp", "router"),
            *EXPERT_BIASES,
            layer("self_attn.sinks", "attn_sinks.weight", whole=True),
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
            *decoder(),
            *attention(),
            *mlp("feed_forward"),
            *experts("feed_forward", "router"),
            *shared_expert("feed_forward"),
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


def mtp_tensors(architecture: Architecture) -> Tensors:
    """Those of an MTP layer, which is one more block. Nemotron's alone has a second norm that its others lack."""
    stored = next((each.transforms for each in architecture.tensors if each.gguf_name == "output_norm"), ())
    norms = {"enorm": "enorm", "hnorm": "hnorm", "shared_head.norm": "shared_head_norm"}
    own = (layer(name, f"nextn.{gguf_name}", *stored) for name, gguf_name in norms.items())
    return layer("second_norm", "post_attention_norm"), layer("eh_proj", "nextn.eh_proj"), *own, *architecture.tensors


def architecture_for(model_type: str) -> tuple[str, Architecture] | None:
    """The GGUF architecture that stores a text model of this type, and its name."""
    for name, plain in ARCHITECTURES.items():
        for architecture in filter(None, (plain, plain.with_experts)):
            if model_type in (architecture.model_type, *architecture.also_stores):
                return name, architecture
    return None
