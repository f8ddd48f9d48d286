import os

import pytest

from stoker.system.resources import available_memory, usable_cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads, of which the process may use six, and 16 GiB free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4, 5, 8, 9}, raising=False)

    def write(files):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
        }
        for name, text in (siblings | {"proc/meminfo": f"MemAvailable: {16 << 20} kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


def test_without_limits(machine):
    root = machine(
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"}
    )
    assert (usable_cores(root), available_memory(root)) == (6, 16 << 30)


def test_a_parent_cgroups_limits_hold(machine):
    limits = {"cpu.max": "250000 100000", "memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}
    root = machine(
        {"proc/self/cgroup": "0::/pod/app"} | {f"sys/fs/cgroup/pod/{name}": text for name, text in limits.items()}
    )
    assert (usable_cores(root), available_memory(root)) == (2, 4000)


def test_cgroup_version_1(machine):
    limits = {
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "5000",
    }
    groups = {"proc/self/cgroup": "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a"}
    root = machine(groups | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()})
    assert (usable_cores(root), available_memory(root)) == (1, 5000)
