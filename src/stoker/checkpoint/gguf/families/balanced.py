"""The mixtures with DeepSeek V3's router in GGUF: GLM-4.x, MiniMax-M2, and those with latent attention."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.families.blocks import (
    BALANCED,
    DENSE,
    EXPERTS,
    KV_HEADS,
    LEADING_DENSE,
    ONLY_SIGMOID,
    WITH_SIGMOID,
    attention,
    decoder,
    experts,
    fused_experts,
    head_norms,
    layer,
    layers,
    mlp,
    router_bias,
    shared_expert,
)
from stoker.checkpoint.gguf.schema import Architecture, ModelFile, Setting

KEY_LENGTH, VALUE_LENGTH = "attention.key_length", "attention.value_length"
YARN_MULTIPLIER = 0.1  # which this architecture alone includes in yarn_log_multiplier

_FEED_FORWARD = (
    *mlp(),
    *experts("mlp", "gate"),
    *shared_expert("mlp.shared_experts"),
    router_bias("mlp.gate.e_score_correction_bias"),
)
GLM4_MOE = Architecture(
    "glm4_moe",
    (*DENSE, *BALANCED, LEADING_DENSE),
    decoder("post_attention_norm") + attention() + head_norms() + _FEED_FORWARD,
    complete=lambda file, config: config.update(use_qk_norm=file.has("blk.{}.attn_q_norm.weight")),
    fixed_keys=WITH_SIGMOID,
    refused_keys=ONLY_SIGMOID,
)
MINIMAX_M2 = Architecture(
    "minimax_m2",
    DENSE + EXPERTS,
    (*decoder(), *attention(), *head_norms(), *experts("mlp", "gate"), router_bias("mlp.e_score_correction_bias")),
    fixed_keys=WITH_SIGMOID,
    refused_keys=ONLY_SIGMOID,
)


def _latent(file: ModelFile, config: dict[str, Any]) -> None:
    # Without the key it is DeepSeek V2's softmax, but in the first files of GLM-4.7-Flash.
    if not file.get_or("expert_gating_func", 0) and config["vocab_size"] != 154880:
        raise file.error("expert_gating_func", "is not set, so its router is DeepSeek V2's, which is not supported")
    is_v3 = (config["hidden_size"], config["n_routed_experts"]) == (7168, 256)
    if is_v3 and not file.get_or("expert_group_count", 0):  # most files of V3 and R1 are older than the key
        config |= {"n_group": 8, "topk_group": 4}
    # Older files describe the expanded heads in the usual keys.
    keys, values = (file.size(f"{key}_mla", file.get_or(key, 0)) for key in (KEY_LENGTH, VALUE_LENGTH))
    config |= {"qk_nope_head_dim": keys - config["head_dim"], "v_head_dim": values}
    config["q_lora_rank"] = config["q_lora_rank"] or None
    if "mscale_all_dim" in (scaling := config["rope_scaling"] or {}):
        scaling["mscale"] = scaling["mscale_all_dim"] = scaling["mscale_all_dim"] / YARN_MULTIPLIER


DEEPSEEK2 = Architecture(
    "deepseek_v3",
    (
        *(
            replace(each, key="rope.dimension_count") if each.key == KEY_LENGTH else each
            for each in DENSE
            if each.key != KV_HEADS
        ),
        *BALANCED,
        LEADING_DENSE,
        Setting("kv_lora_rank", "attention.kv_lora_rank", int),
        Setting("q_lora_rank", "attention.q_lora_rank", int, lambda _: 0, may_be_zero=True),
    ),
    (
        *decoder(),
        *_FEED_FORWARD,
        fused_experts(),
        *layers("self_attn.", attn_q="q_proj", attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
        *layers("self_attn.", attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm"),
        *layers("self_attn.", attn_kv_b="kv_b_proj", attn_output="o_proj"),
        *(layer(f"self_attn.{each}_b_proj", f"attn_{each}_b.weight", whole=True) for each in "kv"),
    ),
    implied=lambda c: {"qk_rope_head_dim": c["head_dim"], "num_key_value_heads": 1},
    complete=_latent,
    fixed_keys=WITH_SIGMOID,
    refused_keys={
        **ONLY_SIGMOID,
        **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), (0, 1)),
        "attention.temperature_scale": (0,),
    },
    also_stores=("glm4_moe_lite",),
    other_keys=(KV_HEADS, KEY_LENGTH),
)
