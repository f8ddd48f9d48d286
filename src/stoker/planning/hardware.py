"""A machine, as a plan sees it, and finding out about this one without PyTorch or a CUDA context."""

import ctypes
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.system import resources

_PROBE_SECONDS = 60
# Windows lets about half of its RAM be pinned, and grows unstable near that.
_PINNABLE_SHARE_ON_WSL, _PINNABLE_SHARE = 0.4, 0.8
_METAL_SHARE = 2 / 3  # of RAM: the least that macOS recommends as a GPU's working set


@dataclass(frozen=True)
class Gpu:
    """`free` is what a process has once it has made its context. A `unified` one takes its memory from RAM."""

    device: str  # as torch names it
    free: int
    total: int
    name: str = "GPU"
    capability: tuple[int, int] = (8, 0)
    unified: bool = False
    problem: str | None = None

    @property
    def bf16(self) -> bool:
        return self.device != "mps" and self.capability >= (8, 0)


@dataclass(frozen=True)
class Hardware:
    ram: int  # free
    total_ram: int
    cores: int
    gpus: tuple[Gpu, ...] = ()
    wsl: bool = False
    driver: tuple[int, int] | None = None  # the newest CUDA that it runs
    driver_problem: str | None = None

    @property
    def pages_gpu_memory(self) -> bool:
        """Whether a full GPU slows down rather than fails: under Windows' driver, or where its memory is RAM."""
        return self.wsl or resources.WINDOWS or any(gpu.unified for gpu in self.gpus)

    @property
    def pinnable(self) -> int:
        """`ulimit -l` is left out: NVIDIA's driver seldom heeds it, and a refusal to pin is survived."""
        return int(self.total_ram * (_PINNABLE_SHARE_ON_WSL if self.wsl else _PINNABLE_SHARE))


def probe_host() -> Hardware:
    return Hardware(
        resources.available_memory(), resources.total_memory(), resources.usable_cores(), wsl=resources.is_wsl()
    )


def probe(ordinals: Sequence[int] = ()) -> Hardware:
    """With those CUDA devices, or all if it has none of them. With no driver, this starts no process."""
    machine = probe_host()
    if resources.APPLE_SILICON:
        limit = int(machine.total_ram * _METAL_SHARE)
        return replace(machine, gpus=(Gpu("mps", min(machine.ram, limit), limit, "Apple silicon", (0, 0), True),))
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return machine
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_probe.py")), *map(str, ordinals)]
    try:
        report = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_SECONDS).stdout)
    except (subprocess.SubprocessError, ValueError) as error:
        hung = isinstance(error, subprocess.TimeoutExpired)
        report = {"problem": f"no answer in {_PROBE_SECONDS} s" if hung else "it crashed when asked for its devices"}
    gpus = tuple(Gpu(**each | {"capability": tuple(each["capability"])}) for each in report.get("gpus", ()))
    # An integrated GPU counts cached files as taken.
    gpus = tuple(replace(gpu, free=machine.ram) if gpu.unified and not gpu.problem else gpu for gpu in gpus)
    driver = (report["version"] // 1000, report["version"] % 1000 // 10) if "version" in report else None
    return replace(machine, gpus=gpus, driver=driver, driver_problem=report.get("problem"))
