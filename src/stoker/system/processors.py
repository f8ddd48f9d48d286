"""The processor's cores: which CPUs share one, how fast each is, and which memory is near it."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")
_CPUS = "sys/devices/system/cpu"


class Core(NamedTuple):
    node: int  # of memory
    cpus: tuple[int, ...]


def core_siblings(root: Path = _ROOT) -> tuple[tuple[int, ...], ...]:
    """The CPUs within the affinity mask, by physical core."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = read_setting(root / f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, []).append(cpu)
    return tuple(map(tuple, cores.values()))


def working_cores(root: Path = _ROOT) -> tuple[Core, ...]:
    """By node, without the efficiency cores that have under half the speed of the best.

    Every operation waits for its last task, and there one task takes about as long as a fast core's whole share.
    """
    folders = {cpus: root / f"{_CPUS}/cpu{cpus[0]}" for cpus in core_siblings(root)}
    speeds = {cpus: int(read_setting(folder / "cpu_capacity") or 0) for cpus, folder in folders.items()}
    best = max(speeds.values())
    cores = sorted(Core(_node(folders[cpus]), cpus) for cpus, speed in speeds.items() if 2 * speed >= best)
    return tuple(cores[: max(1, len(cores) - _apple_efficiency_cores())])


def _node(cpu: Path) -> int:
    return min((int(link.name.removeprefix("node")) for link in cpu.glob("node[0-9]*")), default=0)


def _apple_efficiency_cores() -> int:
    """macOS names each level of cores, and itself gives busy threads the best."""
    levels = range(int.from_bytes(_sysctl("hw.nperflevels"), "little")) if sys.platform == "darwin" else ()
    slow = (level for level in levels if _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency"))
    return sum(int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), "little") for level in slow)


def _sysctl(name: str) -> bytes:
    """Zeros if there is no such setting."""
    value = ctypes.create_string_buffer(64)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(ctypes.c_size_t(64)), None, ctypes.c_size_t(0))
    return value.raw


def run_on(cpus: Iterable[int]) -> None:
    """Keeps the calling thread on these. Only Linux can."""
    os.sched_setaffinity(0, cpus)


def processor_name() -> str:
    _, found, rest = read_setting(_ROOT / "proc/cpuinfo").partition("model name")
    return rest.partition("\n")[0].strip("\t: ") if found else platform.processor()


def read_setting(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
