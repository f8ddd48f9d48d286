"""The cores and memory that this process may really use, and what it has used."""

import math
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.system.processors import read_setting, working_cores

_ROOT = Path("/")
_MOST_FILES = 1 << 15
WINDOWS = sys.platform == "win32"
APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"


def usable_cores(root: Path = _ROOT) -> int:
    """Working cores within any cgroup's quota. Sibling threads share their vector units."""
    limits = [len(working_cores(root))]
    for folder in _cgroups(root, "cpu"):
        quota = read_setting(folder / "cpu.max").split() or [
            read_setting(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        ]
        if len(quota) == 2 and all(map(str.isdigit, quota)):
            limits.append(max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return min(limits)


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping, within any cgroup's limit. Cached files count as free."""
    system = _fields(root / "proc/meminfo").get("MemAvailable:")
    limits = [system * 1024 if system else total_memory() * 3 // 4]
    for folder, limit in _memory_limits(root):
        usage = _fields(folder / "memory.stat")
        limits.append(limit - usage.get("anon", usage.get("total_rss", 0)))
    return min(limits)


def memory_limit(root: Path = _ROOT) -> int:
    """All the memory there is, within any cgroup's limit. It does not change with what is running."""
    return min([total_memory(), *(limit for _, limit in _memory_limits(root))])


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroups(root, "memory"):
        limit = read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            yield folder, int(limit)


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_wsl(root: Path = _ROOT) -> bool:
    """A custom kernel may have another name, but it reaches the GPU through the same device."""
    return "microsoft" in read_setting(root / "proc/sys/kernel/osrelease").lower() or (root / "dev/dxg").exists()


def raise_file_limit() -> int:
    """To what the administrator allows, and returns that. The usual 1,024 is kept for programs that use select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def resident_bytes() -> int | None:
    pages = read_setting(_ROOT / "proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else None


def bytes_read_from_disk() -> int | None:
    """Reads that the page cache answered are not counted."""
    return _fields(_ROOT / "proc/self/io").get("read_bytes:")


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run but kept waiting. Only Linux says."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and those above them, in version 1 or 2."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, read_setting(path).splitlines())}
