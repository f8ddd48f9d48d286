import pytest

from stoker.config import Config
from stoker.tools.bench.decisions import measure_forking
from tests.models.families import SMALL
from tests.tiny import save_tiny


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_questions_add_only_their_own_tokens_even_with_no_prefix_cache(tmp_path, family):
    save_tiny(tmp_path, family, **SMALL.get(family, {}))
    config = Config(model=str(tmp_path), prefix_cache=False, threads=1, kv_cache_memory=64 << 20)
    result = measure_forking(config, state_tokens=200, question_tokens=60, questions=8, rounds=1)
    assert 200 <= result.state_tokens < 210
    assert 60 <= result.question_tokens < 70
    assert result.one.computed_tokens == result.state_tokens + result.question_tokens
    assert result.many.computed_tokens == result.state_tokens + 8 * result.question_tokens
    assert len(result.ratios) == 1
