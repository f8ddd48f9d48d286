import pytest

from tests.models.families import SMALL
from tests.tiny import assert_matches_transformers, save_tiny

WINDOW = {"use_sliding_window": True, "sliding_window": 40}
VARIANTS = {
    "qwen2, sliding": ("qwen2", WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3, biases": ("qwen3", {"attention_bias": True}),
    "qwen3_moe, partly dense": ("qwen3_moe", WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_5, wide values": ("qwen3_5_text", {"linear_num_value_heads": 2, "linear_value_head_dim": 64}),
    "gpt_oss, clamped": ("gpt_oss", {"swiglu_limit": 0.8}),
    "llama4, two experts": ("llama4_text", {"num_experts_per_tok": 2, "use_qk_norm": False, "moe_layers": [0, 3]}),
}
CASES = {model_type: (model_type, {}) for model_type in SMALL} | VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(tmp_path, case):
    model_type, changes = CASES[case]
    assert_matches_transformers(tmp_path, save_tiny(tmp_path, model_type, **SMALL[model_type] | changes))
