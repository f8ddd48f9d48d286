"""A small configuration of each family, with windows and chunks far shorter than the tests' prompts."""

EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
}
SMALL = {
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96},
    "mistral": {"head_dim": 32, "sliding_window": 40},
    "ministral": {"head_dim": 32, "sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
        | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    "mixtral": EXPERTS,
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 40,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt_oss": EXPERTS | {"head_dim": 32, "sliding_window": 40},
    "llama4_text": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 128,
        "attention_chunk_size": 48,
        "floor_scale": 32,
    },
}
