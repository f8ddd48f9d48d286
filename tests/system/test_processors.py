import os
import sys

import pytest

from stoker.system import processors
from stoker.system.processors import Core, working_cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(count, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)
        for cpu in range(count):
            for name, text in files(cpu).items():
                path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{text}\n")
        return tmp_path

    return write


def test_cores_are_listed_by_node_though_their_numbers_alternate(machine):
    root = machine(8, lambda cpu: {"topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}", f"node{cpu % 2}": ""})
    assert working_cores(root) == (Core(0, (0, 4)), Core(0, (2, 6)), Core(1, (1, 5)), Core(1, (3, 7)))


@pytest.mark.parametrize(
    ("capacities", "kept"),
    [([414, 414, 1024, 1024], [2, 3]), ([280, 855, 855, 1024], [1, 2, 3]), ([1024, 1024, 640, 640], [0, 1, 2, 3])],
)
def test_cores_under_half_the_best_speed_are_left_out(machine, capacities, kept):
    root = machine(4, lambda cpu: {"cpu_capacity": capacities[cpu]})
    assert [core.cpus[0] for core in working_cores(root)] == kept


def test_apples_efficiency_cores_are_left_out(machine, monkeypatch):
    told = {"hw.nperflevels": b"\2", "hw.perflevel0.name": b"Performance", "hw.perflevel1.name": b"Efficiency"}
    told |= {"hw.perflevel0.physicalcpu": b"\10", "hw.perflevel1.physicalcpu": b"\2"}
    root = machine(10, lambda _: {})
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(processors, "_sysctl", lambda name: told[name].ljust(64, b"\0"))
    assert len(working_cores(root)) == 8
