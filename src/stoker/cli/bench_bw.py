import dataclasses
import json
from typing import Annotated

import typer

from stoker.config import Config, resolve

_JSON_VERSION = 1
_LABELS = {
    "ram": "RAM, read",
    "disk": "disk, uncached",
    "pcie_pageable": "PCIe, pageable",
    "pcie_pinned": "PCIe, pinned",
    "pcie_gather": "PCIe, gather kernel",
    "experts_cpu": "experts on the CPU",
    "experts_gpu": "experts on the GPU",
}


def bw(
    model: Annotated[str | None, typer.Option(metavar="MODEL", help="Use its experts' shapes, and its file.")] = None,
    quant: Annotated[str | None, typer.Option(metavar="FORMAT", help="Quantise its experts, as `serve` would.")] = None,
    threads: Annotated[str | None, typer.Option(metavar="N", help="Default: the physical cores allowed.")] = None,
    device: Annotated[str | None, typer.Option(metavar="TEXT", help="auto, cpu, cuda, cuda:N or mps.")] = None,
    seconds: Annotated[float, typer.Option(metavar="NUMBER", min=0, max=60, help="For each figure.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure RAM, disk, PCIe and the expert kernels, alone and contended."""
    from stoker.planning.memory_plan import human
    from stoker.tools.bench.bandwidth import measure_bandwidths

    if quant and not model:
        raise typer.BadParameter("it goes with --model", param_hint="--quant")
    config = resolve(Config, {"model": model or "none", "quant": quant, "threads": threads, "device": device}, None)
    result = measure_bandwidths(config, has_model=bool(model), seconds=seconds)
    if as_json:
        print(json.dumps({"version": _JSON_VERSION} | dataclasses.asdict(result)))
        return
    print(f"Experts  shaped as in {result.experts_of}, {human(result.expert_bytes)} each")
    print(f"Threads  {result.threads}\nDisk     {result.source}\nGPU      {result.gpu or 'none'}\n")
    for name, label in _LABELS.items():
        if name in result.alone:
            print(f"{label:<30}{result.alone[name] / 1e9:>9.2f} GB/s")
        for rival, rate in result.contended.get(name, {}).items():
            print(f"{'  beside ' + _LABELS[rival]:<30}{rate / 1e9:>9.2f}")
