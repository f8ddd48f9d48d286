import os
import sys
from pathlib import Path

import pytest

import stoker
from stoker.backends.cpu import loading as native
from stoker.llm import loading as model
from stoker.system.resources import core_siblings
from tests.planning.machines import machine
from tests.tiny import random_tokens, save_tiny


def test_a_machine_with_a_gpu_loads_in_a_child_process(tmp_path, monkeypatch, caplog):
    """The card is too small to be used, so the child computes on the CPU."""
    save_tiny(tmp_path)

    def reply():
        with stoker.LLM(str(tmp_path), device="auto", kv_cache_memory=1 << 24) as llm:
            return llm.generate(random_tokens(20), max_tokens=8, temperature=0).choices[0].token_ids

    monkeypatch.setattr(model, "find_hardware", lambda _: machine(ram=4))
    expected = reply()
    monkeypatch.setattr(model, "find_hardware", lambda _: machine(0.25, ram=4))
    monkeypatch.setattr(model, "load_in_process", None)
    assert reply() == expected
    assert "running on the CPU alone" in caplog.text


@pytest.mark.skipif(sys.platform != "linux" or len(core_siblings()) < 2, reason="needs Linux and two cores")
def test_workers_are_kept_to_cores_that_have_siblings(monkeypatch):
    first, second = core_siblings()[:2]
    monkeypatch.setattr(native, "core_siblings", lambda: (first + second, second))
    monkeypatch.setattr(native, "shared_pool", native.shared_pool.__wrapped__)
    before, own = set(Path("/proc/self/task").iterdir()), os.sched_getaffinity(0)
    pool = native.compute_pool(2)
    workers = set(Path("/proc/self/task").iterdir()) - before
    assert [os.sched_getaffinity(int(each.name)) for each in workers] == [set(second)] * (pool.threads - 1)
    assert os.sched_getaffinity(0) == own
