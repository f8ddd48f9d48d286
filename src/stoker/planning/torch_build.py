"""Which PyTorch is installed and whether it can drive a card, found without the seconds that importing it takes."""

import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import ConfigError
from stoker.planning.hardware import Gpu

INSTALL_EXTRA = "pip install 'stoker[gpu]'"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: tuple[int, int] | None


def installed_torch() -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    stated = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    major, minor, *_ = map(int, (stated.get("cuda") or "0.0").split("."))
    return TorchBuild(stated["__version__"], (major, minor) if major else None)


def require_torch(what: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(f"{what} needs PyTorch; run {INSTALL_EXTRA}")


def reinstall_advice(gpu: Gpu, driver: tuple[int, int] | None) -> str:
    """CUDA 13 dropped every card before Turing, and Blackwell needs 12.8."""
    old_driver = driver is not None and driver < (13, 0)
    build = "cu126" if gpu.capability < (7, 5) else "cu130"
    if old_driver:
        build = "cu128" if gpu.capability >= (10, 0) else "cu126"
    return f"reinstall torch in its {build} build, with the command that PyTorch's install page gives"


def why_unusable(build: TorchBuild | None, gpu: Gpu, driver: tuple[int, int] | None) -> str | None:
    """The cause and its cure, where versions alone settle it. `stoker doctor` also asks PyTorch itself."""
    if build is None:
        return f"PyTorch is not installed; run {INSTALL_EXTRA}"
    if gpu.problem:
        return f"the driver says: {gpu.problem}"
    if gpu.device == "mps":
        return None
    if build.cuda is None:
        cause = "is built without CUDA"
    elif driver and driver[0] < build.cuda[0]:
        cause = f"needs a driver for CUDA {build.cuda[0]}, and this one is for {driver[0]}.{driver[1]}"
    elif (build.cuda >= (13, 0) and gpu.capability < (7, 5)) or (build.cuda < (12, 8) and gpu.capability >= (10, 0)):
        cause = "has no kernels for compute capability {}.{}".format(*gpu.capability)
    else:
        return None
    return f"PyTorch {build.version} {cause}; {reinstall_advice(gpu, driver)}"
