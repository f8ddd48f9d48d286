"""Ranks that open the same model agree that they have."""

import pytest

from stoker.backends.parallel.terms import _fingerprint
from stoker.checkpoint.open import open_checkpoint
from stoker.models import trace
from tests.models.families import SMALL
from tests.tiny import save_tiny


@pytest.mark.parametrize("model_type", ["qwen4_exp_text", "gemma4_text"])
def test_a_model_with_a_table_on_disk_has_one_fingerprint(tmp_path, model_type):
    save_tiny(tmp_path, model_type, **SMALL[model_type])
    one, other = (trace(open_checkpoint(str(tmp_path))) for _ in range(2))
    assert _fingerprint(one) == _fingerprint(other)
