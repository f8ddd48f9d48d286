"""The pool's decisions, on models that are only names."""

import asyncio
import random
import threading
from types import SimpleNamespace

import pytest

from stoker.config import Config
from stoker.engine.interface import Stats
from stoker.errors import EngineError, ModelError
from stoker.models.heads import Heads
from stoker.planning.sharing import Share
from stoker.server import pool as pool_module
from stoker.server.http.errors import HttpError
from stoker.server.pool import Entry, Pool


class FakeEntry(Entry):
    def load(self):
        self.gate.wait(60)
        if self.broken:
            raise self.broken
        engine = SimpleNamespace(max_model_len=8, closed=False, stats=lambda: Stats(running=1, generated_tokens=5))
        engine.close = lambda: setattr(engine, "closed", True)
        return SimpleNamespace(names=[self.name], engine=engine, close=engine.close, heads=Heads(), vision=None)


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr(pool_module, "return_memory", lambda: None)


def pool_with(budget, **sizes):
    entries = [FakeEntry(Config(model=name), share=Share(size, None, 8)) for name, size in sizes.items()]
    for entry in entries:
        entry.broken, entry.gate = None, threading.Event()
        entry.gate.set()
    return Pool(entries, budget=budget), *entries


def asynchronous(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def states(pool):
    return [entry.state for entry in pool.entries]


@asynchronous
async def test_the_least_recently_used_leaves():
    pool, a, b, c = pool_with(2, a=1, b=1, c=1)
    for entry in (a, b, a, c):
        await pool.load(entry)
    assert (states(pool), a.loads) == (["loaded", "unloaded", "loaded"], 1)


@asynchronous
async def test_an_idle_model_leaves_before_a_busy_one():
    pool, a, b, c = pool_with(2, a=1, b=1, c=1)
    with pool.using(a) as ready:
        await ready
        await pool.load(b)
        await pool.load(c)
    assert states(pool) == ["loaded", "unloaded", "loaded"]


@asynchronous
async def test_a_busy_model_finishes_its_requests_but_cannot_starve_another():
    pool, a, b = pool_with(1, a=1, b=1)
    with pool.using(a) as ready:
        engine = (await ready).engine
        other = asyncio.create_task(pool.load(b))
        await until(lambda: a.draining)
        later = asyncio.create_task(pool.load(a))
        await asyncio.sleep(0.01)
        assert (states(pool), engine.closed, later.done()) == (["draining", "waiting"], False, False)
    await asyncio.gather(other, later)
    assert (engine.closed, a.loads, b.loads) == (True, 2, 1)


@asynchronous
async def test_nothing_is_unloaded_for_a_request_that_has_gone():
    pool, a, b = pool_with(1, a=1, b=1)
    with pool.using(a) as ready:
        await ready
        with pool.using(b):
            await until(lambda: a.draining)
        await pool.load(a)
    assert (states(pool), a.loads, b.loads) == (["loaded", "unloaded"], 1, 0)


@asynchronous
async def test_requests_share_a_load_and_loaded_models_go_on_meanwhile():
    pool, a, b = pool_with(2, a=1, b=1)
    await pool.load(a)
    b.gate.clear()
    waiting = asyncio.gather(*(pool.load(b) for _ in range(3)))
    await until(lambda: b.state == "loading")
    await pool.load(a)
    assert b.report()["awaiting_load"] == 3
    b.gate.set()
    await waiting
    assert b.loads == 1


@asynchronous
async def test_a_failed_load_fails_only_its_requests_and_is_tried_again():
    pool, a, b = pool_with(2, a=1, b=1)
    b.broken = ModelError("a tensor is missing")
    failure, _ = await asyncio.gather(pool.load(b), pool.load(a), return_exceptions=True)
    assert isinstance(failure, HttpError)
    assert (failure.status, str(failure)) == (500, "b could not be loaded: a tensor is missing")
    assert states(pool) == ["loaded", "failed"]
    b.broken = None
    await pool.load(b)
    assert (b.state, b.failure) == ("loaded", None)


@asynchronous
async def test_unloading_waits_for_requests_and_keeps_the_counters():
    pool, a = pool_with(None, a=1)
    with pool.using(a) as ready:
        engine = (await ready).engine
        unloading = asyncio.create_task(pool.unload(a))
        await until(lambda: a.draining)
        assert not engine.closed
    await unloading
    assert (engine.closed, a.report()["running"], a.report()["generated_tokens"]) == (True, 0, 5)
    await pool.load(a)
    assert (a.report()["running"], a.report()["generated_tokens"]) == (1, 10)


@asynchronous
async def test_a_model_that_got_a_request_meanwhile_is_not_unloaded_for_a_long_one():
    pool, a, b = pool_with(3, a=1, b=3)
    b.share, limits = Share(3, None, 8, elastic=2), []
    for entry in (a, b):
        await pool.load(entry)
    b.model.engine.limit_cache, b.model.engine.stats = limits.append, lambda: Stats(cache_used_bytes=2)
    await pool._turn.acquire()
    pool._turn.locked = lambda: False  # as when it is being handed to the next in line
    with pool.using(b):
        await until(lambda: len(limits) > 1)
        with pool.using(a) as ready:
            engine = (await ready).engine
            pool._turn.release()
            await until(lambda: len(limits) > 4)
            assert not engine.closed
        await until(lambda: engine.closed)


@asynchronous
async def test_stopping_fails_whatever_waits():
    pool, a = pool_with(1, a=1)
    a.gate.clear()
    waiting = asyncio.create_task(pool.load(a))
    await until(lambda: a.loading)
    await pool.stop()
    a.gate.set()
    for request in (waiting, pool.load(a)):
        with pytest.raises(EngineError, match="stopping"):
            await request


@asynchronous
async def test_random_traffic_keeps_the_budget_and_every_request_ends():
    pool, *entries = pool_with(5, a=1, b=2, c=3, d=5)
    chance = random.Random(0)

    async def request(entry):
        with pool.using(entry) as ready:
            engine = (await ready).engine
            await asyncio.sleep(chance.random() / 1000)
            assert not engine.closed
            assert sum(each.reserved for each in entries if each.model or each.loading) <= pool.budget

    tasks = []
    for _ in range(300):
        tasks.append(asyncio.create_task((pool.unload if chance.random() < 0.05 else request)(chance.choice(entries))))
        await asyncio.sleep(chance.random() / 1000)
        if chance.random() < 0.2:
            chance.choice(tasks[-5:]).cancel()
    await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert not any(entry.users or entry.waiters for entry in entries)
    assert min(entry.loads for entry in entries) > 1
