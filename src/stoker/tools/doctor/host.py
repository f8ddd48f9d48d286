"""Findings about the processor, memory and disk."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import stoker
from stoker import _native
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import human
from stoker.system.resources import core_siblings, read_setting
from stoker.tools.doctor.finding import Finding, Status

_LITTLE_DISK = 5 << 30
_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"


def host_findings(machine: Hardware, downloads: Path, root: Path) -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}{', under WSL2' * machine.wsl}"
    yield Finding("stoker", f"{stoker.__version__}, on Python {platform.python_version()} and {system}")
    yield _processor(machine, root)
    yield Finding("RAM", f"{human(machine.ram)} free of {human(machine.total_ram)}")
    if "[never]" in read_setting(root / _HUGE_PAGES):
        cure = f"Run `echo madvise | sudo tee /{_HUGE_PAGES}`."
        yield Finding("RAM", "huge pages are off, which slows decoding on the CPU", Status.WARNING, cure)
    if machine.wsl:
        text = f"Windows limits pinned memory, so at most {human(machine.pinnable)} of experts will be pinned"
        cure = "WSL2 has half of the RAM by default; raise `memory` in %UserProfile%\\.wslconfig for larger models."
        yield Finding("WSL2", text, Status.WARNING, cure)
    yield _disk(machine, downloads)


def _processor(machine: Hardware, root: Path) -> Finding:
    isa, visible = _native.instruction_sets()[0], len(core_siblings(root))
    text = f"{machine.cores} physical core{'s' * (machine.cores > 1)} allowed, with {isa} kernels"
    if isa == "portable":
        cure = "Tuned kernels need AVX2 or NEON. In a virtual machine, pass the host's processor type through."
        return Finding("Processor", f"{text}, which are slow", Status.WARNING, cure)
    if machine.cores < visible:
        cure = "Raise the container's CPU limit (Docker's --cpus) to use more."
        return Finding("Processor", f"{text}; a quota leaves out the rest of {visible}", Status.WARNING, cure)
    return Finding("Processor", text)


def _disk(machine: Hardware, folder: Path) -> Finding:
    cure = "Set HF_HOME to a folder on another disk."
    if not os.access(folder, os.W_OK):
        return Finding("Disk", f"models cannot be downloaded: {folder} is not writable", Status.WARNING, cure)
    free = shutil.disk_usage(folder).free
    text = f"{human(free)} free for downloads, in {folder}"
    if machine.wsl and folder.match("/mnt/?" + "/*" * (len(folder.parts) - 3)):
        return Finding("Disk", f"{text}, on a Windows drive, which WSL2 reads slowly", Status.WARNING, cure)
    return Finding("Disk", text, Status.WARNING, cure) if free < _LITTLE_DISK else Finding("Disk", text)
