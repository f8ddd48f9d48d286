"""The kernels in Triton. Importing this package imports neither PyTorch nor Triton."""

import functools
import logging
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.graph.tiles import Card

if TYPE_CHECKING:
    import torch

    from stoker.backends.torch.kernels import Kernels

_OLDEST_CARD = (7, 0)
_OLDEST_TRITON = (3, 6)


def load_kernels(device: "torch.device", dtype: "torch.dtype") -> "Kernels":
    """Triton's kernels if they run on `device`, or else their references, with a warning the first time."""
    from stoker.backends.torch.reference import ReferenceKernels

    if device.type == "cpu" and not _interpreting():
        return ReferenceKernels(dtype)
    if obstacle := find_obstacle(device):
        _warn(obstacle)
        return ReferenceKernels(dtype)
    from stoker.backends.torch.triton.kernels import TritonKernels

    return TritonKernels(dtype, Card(tensor_cores=True) if device.type == "cpu" else Card.of(_capability(device)))


@functools.cache
def find_obstacle(device: "torch.device") -> str | None:
    """Why Triton cannot run on a device, and the cure. None if a real launch gave the right answer."""
    if device.type != "cuda" and not (device.type == "cpu" and _interpreting()):
        return f"Triton does not support {device.type} devices. It needs an NVIDIA card."
    if device.type == "cuda" and (capability := _capability(device)) < _OLDEST_CARD:
        return "The card is sm_{}{}, which is too old for Triton. It needs sm_70 (Volta) or later.".format(*capability)
    try:
        _try_launch(device)
    except Exception as error:  # Triton builds a C module, and runs ptxas and the driver; each fails in its own way.
        if "out of memory" in str(error):
            raise
        return _explain(error)
    return None


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _capability(device: "torch.device") -> tuple[int, int]:
    import torch

    return torch.cuda.get_device_capability(device)


def _try_launch(device: "torch.device") -> None:
    """A quantised product, as it asks more of the compiler and the launcher than a trivial kernel would."""
    import torch

    from stoker.backends.torch.triton.check import TOLERANCES, check_kernels
    from stoker.backends.torch.triton.kernels import TritonKernels

    kernels = TritonKernels(torch.float16, Card())
    (error,) = check_kernels(kernels, device, torch.float16, "linear Q4_0, 1 ").values()
    if not error <= TOLERANCES[torch.float16]:
        raise RuntimeError("a trial kernel gave a wrong result")


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return "Triton is not installed. Run `pip install 'stoker[gpu]'`, on Linux or under WSL2."
    version = getattr(sys.modules.get("triton"), "__version__", None)
    if version and tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {version} is too old. Run `pip install --upgrade torch`, which brings its own."
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton found no C compiler. Install one (`apt install gcc`), or name it in CC."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python.h. Install Python's headers (`apt install {package}`)."
    cause = (str(error).strip().splitlines() or [""])[-1]
    if "libcuda" in str(error):
        return "Triton cannot find libcuda.so. Name its folder in TRITON_LIBCUDA_PATH (under WSL2, /usr/lib/wsl/lib)."
    return (
        f"Triton failed to run a kernel ({type(error).__name__}: {cause}). "
        "Update the NVIDIA driver, and check that TRITON_CACHE_DIR can be written."
    )


@functools.cache
def _warn(obstacle: str) -> None:
    logging.getLogger("stoker").warning("running on plain PyTorch kernels, which are slower. %s", obstacle)
