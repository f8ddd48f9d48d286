import pytest

from tests.tiny import assert_matches_transformers, save_tiny

ORIGINAL = {"original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd widths": {"head_dim": 20, "hidden_size": 90, "intermediate_size": 75, "num_key_value_heads": 6},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | ORIGINAL
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 32.0} | ORIGINAL},
    "yarn with options": {
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 8.0, "truncate": False}
        | {"mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 5e4}
        | ORIGINAL
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    assert_matches_transformers(tmp_path, save_tiny(tmp_path, "llama", **VARIANTS[variant]))


def test_matches_across_attention_spans(tmp_path):
    assert_matches_transformers(tmp_path, save_tiny(tmp_path), length=700, tolerance=2e-4)
