from tests.models.families import MULTIPLIERS
from tests.tiny import assert_matches_transformers, save_tiny


def test_dense_matches_transformers(tmp_path):
    assert_matches_transformers(tmp_path, save_tiny(tmp_path, "granite", **MULTIPLIERS))


def test_moe_matches_transformers(tmp_path):
    model = save_tiny(tmp_path, "granitemoe", num_local_experts=8, num_experts_per_tok=3, **MULTIPLIERS)
    assert_matches_transformers(tmp_path, model)
