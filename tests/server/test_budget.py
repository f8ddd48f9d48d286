"""Who gives way when caches fill."""

from stoker.engine.cache.blocks import CacheLimit
from stoker.server.budget import Holder, cache_limits, overdraft


def resting(fixed, idle, last_used):
    return Holder(fixed, 0, idle, None, last_used)


def test_the_oldest_idle_prefixes_go_first_and_no_model_leaves():
    holders = [resting(10, 40, last_used=1), resting(10, 40, last_used=2), Holder(10, 20, 0, 5, 0)]
    assert [each.idle for each in cache_limits(holders, 100)] == [10, 50, 50]
    assert overdraft(holders, 100) < 0


def test_a_running_sequence_may_grow_into_a_resting_models_memory():
    holders = [Holder(10, 70, 5, 1, 0), resting(30, 5, last_used=2)]
    assert cache_limits(holders, 100)[0] == CacheLimit(running=90, idle=0)
    assert overdraft(holders, 100) == 10


def test_the_model_with_the_later_request_waits_until_one_ends():
    earlier, later = Holder(10, 50, 0, 1, 0), Holder(10, 25, 0, 2, 0)
    assert [each.running for each in cache_limits([later, earlier], 100)] == [30, 80]
    assert [each.running for each in cache_limits([later._replace(running=35), earlier], 100)] == [0, 80]
    assert [each.running for each in cache_limits([later._replace(running=0, paused=True), earlier], 100)] == [0, 80]
