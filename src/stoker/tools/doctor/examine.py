"""The order of the examination, and its time limits."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from stoker.checkpoint.hub import download_folder
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.planning.devices import select_gpus
from stoker.planning.hardware import probe
from stoker.planning.torch_build import INSTALL_EXTRA, installed_torch, why_unusable
from stoker.tools.doctor.apart import Part, run_apart
from stoker.tools.doctor.finding import Finding, Status
from stoker.tools.doctor.machine import card_findings, host_findings, torch_findings
from stoker.tools.doctor.trial import Trial

# Seconds from the start by which each stage must end. Time that one does not use goes to the next.
_TORCH, _CHECKS, _DENSE, _MIXTURE, _PEER = 90, 220, 310, 420, 465
_MOST_PROCESSES, _RAM_EACH, _VRAM_EACH = 8, 3 << 30, 1 << 30


def examine(device: str | None, root: Path = Path("/")) -> Iterator[Finding]:
    """With a `device`, that one is also checked and timed."""
    began, config = time.monotonic(), Config(model="none", device="auto" if device in (None, "cuda") else str(device))
    machine, build = probe(), installed_torch()
    yield from host_findings(machine, download_folder(), root)
    yield from card_findings(machine, build, root)
    usable = [gpu for gpu in machine.gpus if not why_unusable(build, gpu, machine.driver)]
    parts = [Part("PyTorch", partial(torch_findings, gpu, machine.driver)) for gpu in usable]
    yield from run_apart(parts, began + _TORCH, _MOST_PROCESSES)
    if device is None:
        return
    if build is None:
        raise ConfigError(f"--gpu needs PyTorch; run {INSTALL_EXTRA}")
    gpus = select_gpus(config, machine).gpus
    gpu = max((each for each in gpus if each in usable), key=lambda each: each.free, default=None)
    if gpu is None and device != "cpu":
        raise ConfigError("--gpu found no GPU that can be used; `--device cpu` rehearses it without one")
    yield from _try_out(Trial(replace(machine, gpus=(gpu,) if gpu else ())), began)
    yield Finding("Time", f"{time.monotonic() - began:.0f} s in all")


def _try_out(trial: Trial, began: float) -> Iterator[Finding]:
    from stoker.tools.doctor import kernels, models, peer, timings

    os.environ["HF_HUB_OFFLINE"] = "1"  # for the children: transformers may look for kernels on the hub
    machine, gpu = trial.hardware, trial.gpu
    if gpu is None:
        text = "torch on the CPU stands for a GPU, with miniature models; the speeds mean nothing"
        yield Finding("Rehearsal", text, Status.WARNING)
    # Compiling takes most of the checks' time, and one core, so they run side by side. Timings run alone.
    room = (machine.cores, machine.ram // _RAM_EACH, gpu.free // _VRAM_EACH if gpu else _MOST_PROCESSES)
    at_once = max(1, min(_MOST_PROCESSES, *room))
    shares = max(1, at_once - len(models.CASES))
    checks = [Part("Kernels", partial(kernels.check_share, trial, share, shares)) for share in range(shares)]
    checks += (Part("Models", partial(models.check_model, trial, name)) for name in models.CASES)
    yield from run_apart(checks, began + _CHECKS, at_once)
    for mixture, limit in ((False, _DENSE), (True, _MIXTURE)):
        part = Part("Timing", partial(timings.time_model, trial, mixture, time.time()))
        yield from run_apart([part], began + limit)
    if find_spec("transformers"):
        yield from run_apart([Part(peer.TOPIC, partial(peer.time_transformers, trial, time.time()))], began + _PEER)
    else:
        yield Finding(peer.TOPIC, "is not installed, so not timed", Status.WARNING, "Run `pip install transformers`.")
