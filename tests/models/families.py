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
GEMMA4 = {
    "num_hidden_layers": 6,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "final_logit_softcapping": 4.0,
}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64}
GEMMA4_MOE |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
BALANCED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "routed_scaling_factor": 1.7}
GROUPS = {"n_group": 4, "topk_group": 2}
LATENT = BALANCED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
# With few index heads, many blocks would tie at a score of zero.
STREAMS = HYBRID | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "rope_parameters": HYBRID["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "hc_lowrank": 32,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
INKLING = {
    "unpadded_vocab_size": 290,
    "head_dim": 32,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 40,
    "rel_extent": 50,
    "log_scaling_n_floor": 64,
    "intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_layers_per_attn_res_block": 2,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 4.0,
    "mlp_up_softcap": 2.0,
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
    "gemma4_text": GEMMA4
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
    | {
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 300,
    },
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32},
    "lfm2_moe": QWEN_EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    "lfm3": {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 40},
    "nemotron_h": BALANCED
    | {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "ME*-ME",
        "head_dim": 32,
        "moe_shared_expert_intermediate_size": 96,
    }
    | {"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 3, "ssm_state_size": 16},
    "granitemoehybrid": MULTIPLIERS
    | EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 64}
    | {"mamba_n_heads": 6, "mamba_d_state": 16},
    "qwen3_next": HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96, "rope_parameters": None},
    "qwen4_exp_text": STREAMS
    | QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 96, "output_gate_type": "sigmoid", "ple_layer_ids": [3], "ple_embed_dim": 128}
    | {"heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4, "eos_token_id": 7},
    "qwen4_text": STREAMS,
    "glm4_moe": BALANCED | GROUPS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": EXPERTS | {"head_dim": 32, "rotary_dim": 16},
    "glm4_moe_lite": LATENT,
    "deepseek_v3": LATENT
    | GROUPS
    | {"first_k_dense_replace": 1}
    | {
        "rope_scaling": {
            "type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        }
    },
    "phi3": {
        "original_max_position_embeddings": 64,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "muse_glimmer_text": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "sliding_window": 40,
        "final_logit_softcapping": 2.0,
        "qk_scale_factor": 1.6,
    },
    "inkling2_text": INKLING | {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]},
    "inkling2_loop_text": INKLING
    | {"num_hidden_layers": 7, "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"]}
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 6, "loop_gate_rank": 16},
}
