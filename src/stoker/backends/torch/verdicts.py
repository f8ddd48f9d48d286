"""What a first start found, kept so that later starts with the same card, software and shapes need not check."""

import ctypes
import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path

import torch
from platformdirs import user_cache_path

from stoker.backends.torch.device import Device
from stoker.errors import ConfigError
from stoker.system.textfile import write_text

log = logging.getLogger("stoker")

_VERSION = 1


class Verdict:
    """`subject` has whatever decides which kernels and graphs a model uses. A damaged file is no verdict."""

    def __init__(self, device: Device, subject: object) -> None:
        card = describe_card(device)
        key = hashlib.sha256(repr((card, _digest_of_kernels(), subject)).encode()).hexdigest()[:32]
        self._card, self.path = card, verdicts_folder() / f"{key}.json"

    def recall(self) -> set[str] | None:
        """The names of what was wrong."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self.path.read_bytes())
            if self._card and stored["version"] == _VERSION:
                return set(map(str, stored["wrong"]))
        return None

    def remember(self, wrong: set[str]) -> None:
        if not self._card:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_text(self.path, json.dumps({"version": _VERSION, "card": self._card, "wrong": sorted(wrong)}))
        except (OSError, ConfigError) as error:
            log.info("Check    its verdict cannot be kept, so the next start will check again: %s", error)


def verdicts_folder() -> Path:
    return user_cache_path("stoker") / "gpu-checks"


def describe_card(device: Device) -> str | None:
    """With the software that runs it. None for a device that only stands for a card."""
    if not device.is_cuda:
        return None
    import triton

    name = torch.cuda.get_device_name(device.place)
    return f"{name}, driver {_driver_version()}, PyTorch {torch.__version__}, Triton {triton.__version__}"


def _driver_version() -> str:
    """NVML comes with every driver, though a container may leave it out."""
    text = ctypes.create_string_buffer(80)
    with suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
    return text.value.decode() or "unknown"


def _digest_of_kernels() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()
