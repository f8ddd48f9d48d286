"""Findings about GPUs, their driver, and whether the installed PyTorch and Triton can drive them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.memory_plan import human
from stoker.planning.torch_build import TorchBuild, reinstall_advice, why_unusable
from stoker.system.resources import read_setting
from stoker.tools.doctor.finding import Finding, Status

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_CROWDED = 0.75  # of a card's memory, free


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
