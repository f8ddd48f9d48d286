"""Findings about the processor, memory, disk and GPUs, and whether the installed PyTorch can drive those."""

import os
import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import stoker
from stoker import _native
from stoker.config.schema import human
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.torch_build import TorchBuild, reinstall_advice, why_unusable
from stoker.system.processors import read_setting, working_cores
from stoker.tools.doctor.finding import Finding, Status

_LITTLE_DISK = 5 << 30
_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_CROWDED = 0.75  # of a card's memory, free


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
    isa, visible = _native.instruction_sets()[0], len(working_cores(root))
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


def card_findings(machine: Hardware, build: TorchBuild | None, root: Path) -> Iterator[Finding]:
    """All that can be known without importing PyTorch."""
    if machine.driver_problem:
        cure = "Restart the machine if the driver was just updated. Otherwise reinstall it, until `nvidia-smi` works."
        yield Finding("Driver", f"NVIDIA's does not work: {machine.driver_problem}", Status.FAILED, cure)
    elif machine.driver:
        yield Finding("Driver", "NVIDIA's, for CUDA up to {}.{}".format(*machine.driver))
    elif not machine.gpus:
        yield _no_card(root)
    for gpu in machine.gpus:
        text = f"{gpu.name}, with {human(gpu.free)} free of {human(gpu.total)}"
        if gpu.device != "mps":
            text += ", compute capability {}.{}".format(*gpu.capability) + ", so float16" * (not gpu.bf16)
        if gpu.problem:
            cure = "See with `nvidia-smi` which process holds it."
            yield Finding(gpu.device, f"{gpu.name} cannot be opened: {gpu.problem}", Status.FAILED, cure)
        elif reason := why_unusable(build, gpu, machine.driver):
            cause, _, command = reason.partition("; run ")
            # Apple's GPU is used only when it is asked for.
            status = Status.WARNING if gpu.device == "mps" else Status.FAILED
            yield Finding(gpu.device, f"{text}, cannot be used: {cause}", status, f"Run `{command}`.")
        elif gpu.free < _CROWDED * gpu.total and not gpu.unified:
            yield Finding(gpu.device, text, Status.WARNING, "Close what `nvidia-smi` lists, to leave more for a model.")
        else:
            yield Finding(gpu.device, text)
    if machine.wsl and machine.gpus:
        cure = "The plan leaves a wider margin for that. Keep other programs off the card while serving."
        yield Finding("WSL2", "a full card is paged to RAM without an error, and gets slow", Status.WARNING, cure)


def _no_card(root: Path) -> Finding:
    on_the_bus = any(
        read_setting(each / "vendor") == _NVIDIA and read_setting(each / "class").startswith(_DISPLAY_CLASS)
        for each in root.glob("sys/bus/pci/devices/*")
    )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Finding(
            "GPU", f"none within CUDA_VISIBLE_DEVICES={visible}", Status.WARNING, "Unset it to see them all."
        )
    if on_the_bus:
        cure = "Install NVIDIA's driver. In a container, pass the card in (Docker's --gpus all)."
        return Finding("GPU", "there is an NVIDIA card, but no driver offers it", Status.WARNING, cure)
    return Finding("GPU", "none, so models run on the CPU")


def torch_findings(gpu: Gpu, driver: tuple[int, int] | None) -> Iterator[Finding]:
    """Asks PyTorch and Triton themselves, so it makes a CUDA context."""
    cure = f"To mend it, {reinstall_advice(gpu, driver)}."
    try:
        import torch

        if gpu.device != "mps" and (targets := torch.cuda.get_arch_list()) and not runs_on(targets, gpu.capability):
            text = "{} has kernels for {}, and {} is sm_{}{}"
            text = text.format(torch.__version__, " ".join(targets), gpu.device, *gpu.capability)
            yield Finding("PyTorch", text, Status.FAILED, cure)
            return
        ones = torch.ones(16, 16, device=gpu.device)
        if (ones @ ones).sum().item() != 16**3:
            raise RuntimeError("a trial product was wrong")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        yield Finding("PyTorch", f"cannot compute on {gpu.device}: {cause}", Status.FAILED, cure)
        return
    yield Finding("PyTorch", f"{torch.__version__} computes on {gpu.device}")

    from stoker.backends.torch.device import Device
    from stoker.backends.torch.triton import find_obstacle

    with (device := Device(gpu.device)).current():
        obstacle = find_obstacle(device.place)
    if obstacle:
        yield Finding("Triton", f"{gpu.device} will run on plain PyTorch kernels, slowly", Status.WARNING, obstacle)
    else:
        yield Finding("Triton", f"compiles and runs a kernel on {gpu.device}")


def runs_on(targets: Sequence[str], capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card. Code marked `a` runs on one."""
    for target in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", each) for each in targets)):
        built = int(target[2]), int(target[3])
        portable = target[1] == "compute" and not target[4]
        if built == capability or (built < capability and target[4] != "a" and (portable or built[0] == capability[0])):
            return True
    return False
