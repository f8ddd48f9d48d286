import pytest

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach
from stoker.planning.memory_plan import plan_memory

MIB, GIB = 1 << 20, 1 << 30


def plan(available, window=0, **settings):
    layout = CacheLayout(32, (Reach(window),), (MIB,))
    return plan_memory(Config(model="m", **settings), layout, 131072, GIB, available)


def test_the_context_is_the_models_own_as_far_as_memory_allows():
    assert plan(64 * GIB).context == 131072
    assert plan(GIB + 126 * MIB).context == 99 * 32
    assert plan(GIB + 126 * MIB, window=1024).context == 131072


def test_idle_prefixes_may_fill_the_cache_unless_they_are_given_a_budget():
    assert plan(64 * GIB).idle_bytes == plan(64 * GIB).cache_bytes
    assert plan(64 * GIB, kv_cache_memory=GIB).idle_bytes == GIB
    assert plan(64 * GIB, prefix_cache_memory=GIB).idle_bytes == GIB
    assert plan(64 * GIB, prefix_cache=False).idle_bytes == 0


@pytest.mark.parametrize(
    ("available", "settings", "message"),
    [
        (GIB // 2, {}, "needs 1.0 GiB of memory, and 512 MiB is free"),
        (GIB + 126 * MIB, {"max_model_len": 8192}, "8192 tokens needs 257 MiB .* holds 3168"),
        (64 * GIB, {"max_model_len": 200000}, "own context is 131072"),
        (2 * GIB, {"kv_cache_memory": 2 * GIB}, "more than the 1.0 GiB"),
    ],
)
def test_what_cannot_fit_is_refused(available, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(available, **settings)
