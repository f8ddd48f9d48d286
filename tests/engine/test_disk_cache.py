"""The cache on disk, under the fake model, in which any wrong page or state shows."""

import errno
import os
import random
import stat
import threading
from dataclasses import replace

import numpy as np
import pytest

from stoker.engine.cache import blocks, disk, slots, store
from stoker.engine.cache.blocks import CacheBudget
from stoker.engine.cache.store import Store, erase
from stoker.engine.request import Media, Probe
from stoker.engine.speculation.lookup import Lookup
from stoker.graph.program import Reach
from tests.engine import test_scheduler
from tests.engine.fake import Eager, add, finish, new_core, replies
from tests.engine.test_scheduler import random_budget, random_request, tokens

# With room in a slot for the fake's pickles.
LAYOUTS = {
    name: replace(each, page_bytes=tuple(200 * size for size in each.page_bytes), state_bytes=100 * each.state_bytes)
    for name, each in test_scheduler.LAYOUTS.items()
}
LAYOUTS["windowed and recurrent"] = replace(LAYOUTS["recurrent"], reaches=(Reach(6),))
AMPLE = CacheBudget(10**8, 10**7, 10**7)
PROMPT = tokens(50)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    for module in (disk, blocks):
        monkeypatch.setattr(module, "SHORTEST", 8)
    monkeypatch.setattr(disk, "_LEAST_GAIN", 2)
    monkeypatch.setattr(slots, "_WARM_BYTES", 20)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def start(folder, kind="full", budget=AMPLE, size=10**7, key="k", **options):
    return new_core(LAYOUTS[kind], budget, store=Store(folder, size, lambda: key), **options)


def ask(core, prompt=PROMPT, **params):
    """Returns the tokens that came from a cache, once the reply has proved right."""
    events, alone = add(core, "r", prompt, **params), new_core(LAYOUTS["full"], CacheBudget(10**8, 0))
    expected = add(alone, "r", prompt, **params)
    finish(core), finish(alone)
    assert replies(events) == replies(expected)
    return events[0].cached_tokens


def serve_once(folder, prompt=PROMPT, params=None, **options):
    core = start(folder, **options)
    cached = ask(core, prompt, **params or {})
    core.close(sound=True)
    return cached


def entries(folder):
    return sorted(each for each in folder.iterdir() if each.name != "ledger")


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_prefix_outlives_a_restart_and_is_written_once(tmp_path, kind):
    assert serve_once(tmp_path, kind=kind) == 0
    written = {each: each.stat().st_ino for each in entries(tmp_path)}
    assert serve_once(tmp_path, kind=kind) == (49 if "recurrent" in kind else 48)
    assert written == {each: each.stat().st_ino for each in entries(tmp_path)}
    assert {stat.S_IMODE(each.stat().st_mode) for each in (tmp_path, *tmp_path.iterdir())} == {0o700, 0o600}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_prefix_outlives_eviction(tmp_path, kind):
    room = int(1.3 * LAYOUTS[kind].peak_bytes(56, 16))
    core = start(tmp_path, kind, CacheBudget(room, room, room))
    for seed in (0, 1, 2, 3):
        assert ask(core, [*tokens(50, seed)]) < 8
    assert ask(core) >= 48
    core.close(sound=True)


def test_a_prompt_that_a_stop_cuts_short_is_kept(tmp_path):
    core = start(tmp_path)
    add(core, "r", PROMPT)
    core.step(), core.step()
    core.close(sound=True)
    assert serve_once(tmp_path) == 32


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", LAYOUTS)
def test_any_traffic_and_restarts_give_an_idle_engines_answers(tmp_path, kind, seed, monkeypatch):
    rng, layout, earlier, loaded = random.Random(f"{kind} {seed}"), LAYOUTS[kind], [PROMPT], []
    load = disk.DiskCache.load
    monkeypatch.setattr(disk.DiskCache, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    serve_once(tmp_path, kind=kind)
    for _ in range(4):
        budget = random_budget(rng, layout, 16)
        budget = replace(budget, idle=budget.idle or 1, snapshots=rng.choice([2500, budget.total]))
        options = {"overlap": True} if seed % 2 else {"speculator": Eager([Lookup()], 4, rng)}
        core, requests = start(tmp_path, kind, budget, rng.choice([10**5, 10**7]), **options), []
        for turn in range(60):
            if rng.random() < 0.15:
                prompt, params = random_request(rng, earlier) if rng.random() < 0.8 else (PROMPT, {})
                earlier.append(prompt)
                requests.append((prompt, params, add(core, str(turn), prompt, **params)))
            core.step()
            assert core.scheduler.cache.used_bytes <= budget.total
        finish(core)
        core.close(sound=True)
        core.flush_cache()
        assert core.scheduler.cache.used_bytes == 0
        for prompt, params, events in requests:
            expected = add(alone := new_core(LAYOUTS["full"], CacheBudget(10**8, 0)), "r", prompt, **params)
            finish(alone)
            assert replies(events) == replies(expected)
    assert any(loaded)


def picture(number):
    return {"media": [Media(3, np.arange(6, dtype=np.float32)[:, None] + 10 * number, bytes([number]), (2, 3))]}


def test_nothing_is_shared_across_models_salts_adapters_or_images(tmp_path):
    assert serve_once(tmp_path) == serve_once(tmp_path, key="other") == 0
    for cached in (0, 48):
        for params in ({"salt": b"a"}, {"salt": b"b"}, {"adapter": 0}, picture(1), picture(2)):
            assert serve_once(tmp_path, params=params) == cached


def test_short_prompts_and_probes_are_not_written(tmp_path):
    serve_once(tmp_path, PROMPT[:3])
    core = start(tmp_path)
    add(core, "r", PROMPT, Probe(positions=[49]))
    finish(core)
    core.close(sound=True)
    assert not entries(tmp_path)


DAMAGE = {
    "a flipped bit": lambda data, other: data[:40] + bytes([data[40] ^ 1]) + data[41:],
    "cut short": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "longer": lambda data, other: data + b"x",
    "another version": lambda data, other: data[:7] + b"\2" + data[8:],
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, damage):
    serve_once(tmp_path, kind="recurrent")
    first, second, *_ = sorted(entries(tmp_path), key=lambda each: -each.stat().st_mtime_ns)
    first.write_bytes(DAMAGE[damage](first.read_bytes(), second.read_bytes()))
    (tmp_path / "ledger").write_bytes(b"junk")
    assert [serve_once(tmp_path, kind="recurrent") for _ in range(2)] == [0, 49]


def test_it_is_bounded_and_loses_the_ends_of_the_longest_unused_first(tmp_path):
    size, first, second = 70_000, tokens(50, 1), tokens(50, 2)  # two prompts of 13 pages fit, and a third does not
    for prompt in (first, second, first, tokens(50, 3)):
        serve_once(tmp_path, prompt, size=size)
        assert sum(each.stat().st_size for each in entries(tmp_path)) <= size
    assert serve_once(tmp_path, first, size=size) == 48
    assert 8 <= serve_once(tmp_path, second, size=size) < 48


def test_of_a_prefix_too_long_for_it_the_start_is_kept(tmp_path):
    assert [serve_once(tmp_path, size=20_000) for _ in range(3)] == [0, 28, 28]


def test_a_small_disk_gets_a_small_cache(tmp_path, monkeypatch):
    usage = store.shutil.disk_usage(tmp_path)
    held = lambda: sum(each.stat().st_size for each in entries(tmp_path))  # noqa: E731
    monkeypatch.setattr(store.shutil, "disk_usage", lambda _: usage._replace(free=120_000 - held()))
    for seed in range(3):
        serve_once(tmp_path, tokens(50, seed))
        assert 20_000 < held() <= 30_000


def test_a_days_writes_are_limited_across_restarts_and_flushes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store, "_FILLS_A_DAY", 1)
    for _ in range(3):
        serve_once(tmp_path, size=52_400)
        written = len(entries(tmp_path))
        erase(tmp_path)
    assert written == 0 and "today" in caplog.text
    tomorrow = store.time.time() + 86400
    monkeypatch.setattr(store.time, "time", lambda: tomorrow)
    assert [serve_once(tmp_path, size=52_400) for _ in range(2)] == [0, 48]


def test_a_full_disk_loses_only_cache(tmp_path, monkeypatch, caplog):
    def full(descriptor, data, offset, write=os.pwrite):
        if len(data) > 100:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        assert serve_once(tmp_path) == 0
    assert not entries(tmp_path) and caplog.text.count("No space left") == 1
    assert [serve_once(tmp_path) for _ in range(2)] == [0, 48]


def test_no_step_waits_for_a_disk_that_hangs(tmp_path, monkeypatch):
    room, freed = LAYOUTS["full"].peak_bytes(56, 16), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: freed.wait())
    monkeypatch.setattr(disk, "_MOST_BACKLOG", 10_000)
    core = start(tmp_path, budget=CacheBudget(room, room))
    for seed in range(4):
        ask(core, tokens(50, seed))
    assert core.scheduler.cache.disk.store.backlog == 10_000
    core.flush_cache()
    freed.set()
    erase(tmp_path)
    core.close(sound=True)
    assert not entries(tmp_path)


def test_servers_share_one_folder_and_its_bound(tmp_path):
    def serve(number):
        cached[number] = [serve_once(tmp_path, tokens(50, seed % 4), size=80_000) for seed in range(number, 12)]

    cached = {}
    threads = [threading.Thread(target=serve, args=(number,)) for number in range(2)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert len(cached) == 2 and sum(each.stat().st_size for each in entries(tmp_path)) <= 80_000
