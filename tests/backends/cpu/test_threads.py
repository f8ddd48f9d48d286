import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from stoker import _native
from stoker.backends.cpu import threads
from stoker.system.memory import HUGE_PAGE, Arena
from stoker.system.processors import Core, core_siblings
from tests.tiny import open_runner, random_tokens, run_alone, save_tiny

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(core_siblings()) < 2, reason="needs Linux and two cores"
)


@pytest.fixture
def pretend(monkeypatch):
    def machine(*working, siblings=None):
        monkeypatch.setattr(threads, "working_cores", lambda: working)
        monkeypatch.setattr(threads, "core_siblings", lambda: siblings or [core.cpus for core in working])
        monkeypatch.setattr(threads, "shared_pool", threads.shared_pool.__wrapped__)

    return machine


@needs_two_cores
@pytest.mark.parametrize("reason", ["siblings", "nodes", "a slow core", None])
def test_workers_are_kept_to_their_cores_where_it_matters(pretend, reason):
    first, second = (cpus[:1] for cpus in core_siblings()[:2])
    cores = Core(0, first + second * (reason == "siblings")), Core(int(reason == "nodes"), second)
    pretend(*cores, siblings=[first, second, (99,)] if reason == "a slow core" else None)
    before, own = set(Path("/proc/self/task").iterdir()), os.sched_getaffinity(0)
    pool = threads.compute_pool(2)
    workers = set(Path("/proc/self/task").iterdir()) - before
    assert [os.sched_getaffinity(int(each.name)) for each in workers] == [set(second) if reason else own]
    assert pool.threads == 2 and os.sched_getaffinity(0) == own


@needs_two_cores
def test_each_node_is_first_to_write_its_share_of_the_weights(pretend, monkeypatch):
    first, second = core_siblings()[:2]
    pretend(Core(0, first), Core(1, second))
    monkeypatch.setattr(threads, "_touch", lambda memory: memory.fill(1 + (os.sched_getaffinity(0) == set(second))))
    memory, own = Arena().take(4 * HUGE_PAGE), threading.active_count()
    threads.spread_over_nodes([memory], 2)
    assert memory[::HUGE_PAGE].tolist() == [1, 1, 2, 2] and threading.active_count() <= own


@pytest.mark.parametrize("nodes", [2, 3, 4])
def test_every_huge_page_goes_to_the_node_that_reads_its_middle(nodes):
    whole = Arena().take(24 * HUGE_PAGE)
    cuts = np.sort(np.random.default_rng(nodes).integers(0, len(whole), 12))
    expected = np.zeros(len(whole), np.uint8)
    for matrix, marks in zip(np.split(whole, cuts), np.split(expected, cuts), strict=True):
        for node in range(nodes):
            threads.node_share(matrix, node, nodes)[:] = marks[len(marks) * node // nodes :] = 1 + node
    written = [set(np.unique(page)) - {0} for page in whole.reshape(-1, HUGE_PAGE)[:, ::64]]
    assert written == [{owner} for owner in expected[HUGE_PAGE // 2 :: HUGE_PAGE]]


@pytest.mark.parametrize("nodes", [2, 5])  # five are more than a small matrix has panels
def test_nodes_change_no_bit(tmp_path, monkeypatch, nodes):
    save_tiny(tmp_path)
    tokens = random_tokens(20)
    expected = run_alone(open_runner(tmp_path)[1], tokens)
    monkeypatch.setattr(threads, "shared_pool", lambda *_: _native.ThreadPool(nodes, nodes))
    runner = open_runner(tmp_path)[1]
    assert np.array_equal(run_alone(runner, tokens), expected)
    assert np.array_equal(run_alone(runner, tokens[:3]), expected[:3])
