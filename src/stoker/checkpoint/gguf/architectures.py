"""What each GGUF architecture calls Hugging Face's settings and tensors. The table reads both ways."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.families import balanced, delta_net, gemma4, inkling, lfm, mamba, muse_glimmer
from stoker.checkpoint.gguf.families.blocks import (
    DECODER,
    DENSE,
    EXPERT_WIDTH,
    EXPERTS,
    LOCAL_THETA,
    PARTS,
    WINDOW,
    Tensors,
    attention,
    decoder,
    ends,
    experts,
    head_norms,
    layer,
    layers,
    mlp,
    sandwich_norms,
    shared_expert,
)
from stoker.checkpoint.gguf.schema import Architecture, Setting
from stoker.checkpoint.gguf.transforms import PLUS_ONE, Config

_EXPERT_WIDTH = replace(EXPERT_WIDTH, name="intermediate_size")
_EXPERT_BIASES = tuple(layer(f"mlp.experts.{part}_proj_bias", f"ffn_{part}_exps.bias", whole=True) for part in PARTS)
_GRANITE = DENSE + mamba.MULTIPLIERS
_WITHOUT_ROPE = {mamba.ROPE_SWITCH: (True,)}
_LLAMA = decoder() + attention(interleaved=True)
_QWEN3 = decoder() + attention() + head_norms()


def _gemma3(config: Config) -> dict[str, Any]:
    """llama.cpp knows the 27B, whose attention is scaled differently, by its depth."""
    is_27b = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        DENSE,
        _LLAMA + mlp(),
        with_experts=Architecture("mixtral", DENSE + EXPERTS, _LLAMA + experts("block_sparse_moe", "gate")),
        also_stores=("mistral", "ministral"),
    ),
    "mistral3": Architecture("ministral3", DENSE, _LLAMA + mlp()),
    "granite": Architecture("granite", _GRANITE, _LLAMA + mlp(), refused_keys=_WITHOUT_ROPE),
    "granitemoe": Architecture(
        "granitemoe",
        _GRANITE + EXPERTS,
        _LLAMA + experts("block_sparse_moe", "router.layer"),
        refused_keys=_WITHOUT_ROPE,
    ),
    "qwen2": Architecture("qwen2", DENSE, decoder() + attention() + mlp()),
    "qwen3": Architecture("qwen3", DENSE, _QWEN3 + mlp()),
    "qwen3moe": Architecture(
        "qwen3_moe",
        (*DECODER, *EXPERTS, EXPERT_WIDTH),
        _QWEN3 + experts("mlp", "gate"),
        implied=lambda _: {"norm_topk_prob": True},
    ),
    "qwen3next": delta_net.QWEN3_NEXT,
    "qwen35": delta_net.QWEN35,
    "qwen35moe": delta_net.QWEN35_MOE,
    "qwen4exp": delta_net.QWEN4_EXP,
    "gemma3": Architecture(
        "gemma3_text",
        (
            *DENSE,
            WINDOW,
            Setting("sliding_window_pattern", "attention.sliding_window_pattern", int, lambda _: 6),
            LOCAL_THETA,
        ),
        ends("output_norm", PLUS_ONE) + sandwich_norms(PLUS_ONE) + attention() + head_norms(PLUS_ONE) + mlp(),
        implied=_gemma3,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        (*DECODER, *EXPERTS, _EXPERT_WIDTH, WINDOW),
        (
            *decoder("post_attention_norm"),
            *attention(),
            *experts("mlp", "router"),
            *_EXPERT_BIASES,
            layer("self_attn.sinks", "attn_sinks.weight", whole=True),
        ),
        implied=lambda _: {"swiglu_limit": 7.0},
        refused_keys={"attention.sliding_window_pattern": (2,), "rope.freq_base_swa": (150000,)},
    ),
    "llama4": Architecture(
        "llama4_text",
        (
            *DECODER,
            *EXPERTS,
            _EXPERT_WIDTH,
            Setting("intermediate_size_mlp", "feed_forward_length", int),
            Setting("interleave_moe_layer_step", "interleave_moe_layer_step", int),
        ),
        (
            *decoder(),
            *attention(),
            *mlp("feed_forward"),
            *experts("feed_forward", "router"),
            *shared_expert("feed_forward.shared_expert"),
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
    "phi3": Architecture(
        "phi3",
        (*DENSE, replace(WINDOW, default=lambda _: 0, may_be_zero=True)),
        (
            *decoder(),
            *layers("self_attn.", attn_qkv="qkv_proj", attn_output="o_proj"),
            *layers("mlp.", ffn_up="gate_up_proj", ffn_down="down_proj"),
        ),
    ),
    "gemma4": gemma4.GEMMA4,
    "lfm2": lfm.LFM2,
    "lfm2moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "granitehybrid": mamba.GRANITE_HYBRID,
    "nemotron_h": mamba.NEMOTRON_H,
    "nemotron_h_moe": mamba.NEMOTRON_H_MOE,
    "glm4moe": balanced.GLM4_MOE,
    "minimax-m2": balanced.MINIMAX_M2,
    "deepseek2": balanced.DEEPSEEK2,
    "muse-glimmer": muse_glimmer.MUSE_GLIMMER,
    "inkling2": inkling.PLAIN,
    "inkling2_loop": inkling.LOOP,
}


def mtp_tensors(architecture: Architecture) -> Tensors:
    """Those of an MTP layer, which is one more block. Nemotron's alone has a second norm that its others lack."""
    stored = next((each.transforms for each in architecture.tensors if each.gguf_name == "output_norm"), ())
    norms = {"enorm": "enorm", "hnorm": "hnorm", "shared_head.norm": "shared_head_norm"}
    own = (layer(name, f"nextn.{gguf_name}", *stored) for name, gguf_name in norms.items())
    usual = layer("second_norm", "post_attention_norm"), layer("eh_proj", "nextn.eh_proj"), *own
    return *usual, *architecture.tensors, *architecture.own_mtp


def architecture_for(model_type: str, *, has_experts: bool = False) -> tuple[str, Architecture] | None:
    """What a text model of this type is written as, and its name. `has_experts` chooses between two."""
    found = [
        (name, architecture)
        for name, plain in ARCHITECTURES.items()
        for architecture in filter(None, (plain, plain.with_experts))
        if architecture.is_written and model_type in (architecture.model_type, *architecture.also_stores)
    ]
    return found[-1 if has_experts else 0] if found else None
