import pytest

from tests.models.families import GEMMA4_MOE, SMALL
from tests.tiny import assert_matches_transformers, save_tiny

WINDOW = {"use_sliding_window": True, "sliding_window": 40}
VARIANTS = {
    "qwen2, sliding": ("qwen2", WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3, biases": ("qwen3", {"attention_bias": True}),
    "qwen3_moe, partly dense": ("qwen3_moe", WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_5, wide values": ("qwen3_5_text", {"linear_num_value_heads": 2, "linear_value_head_dim": 64}),
    "gpt_oss, clamped": ("gpt_oss", {"swiglu_limit": 0.8}),
    "llama4, two experts": ("llama4_text", {"num_experts_per_tok": 2, "use_qk_norm": False, "moe_layers": [0, 3]}),
    "gemma4, experts": ("gemma4_text", GEMMA4_MOE),
    "lfm2, biases": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe, plain router": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "lfm3, plain": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    "nemotron, latent": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True, "n_groups": 1}),
    "nemotron, attention last": ("nemotron_h", {"hybrid_override_pattern": "M-M-M*", "use_conv_bias": False}),
    "granite 4, dense": ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "deepseek, plain queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek, 128 heads": ("deepseek_v3", {"num_attention_heads": 128, "num_key_value_heads": 128}),
    "glm4_moe_lite, real latent": ("glm4_moe_lite", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    "phi3, sliding": ("phi3", {"rope_scaling": None, "sliding_window": 40}),
}
CASES = {model_type: (model_type, {}) for model_type in SMALL} | VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(tmp_path, case):
    model_type, changes = CASES[case]
    assert_matches_transformers(tmp_path, save_tiny(tmp_path, model_type, **SMALL[model_type] | changes))


def test_longrope_has_its_short_factors_within_the_original_context(tmp_path):
    model = save_tiny(tmp_path, "phi3", **SMALL["phi3"] | {"original_max_position_embeddings": 256})
    assert_matches_transformers(tmp_path, model, max_model_len=256)
