"""The work of `bandwidth.py` that needs a GPU, and the GPU's own limits."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from stoker.backends.experts.link import open_link
from stoker.backends.matrix import Packed
from stoker.backends.staged import kernels_for, recorders_for
from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import ExpertWeights
from stoker.planning.hardware import Gpu
from stoker.tools.bench.limits import ExpertSample, Transfer, rates

log = logging.getLogger("stoker")

_LAUNCHES = 16  # between two waits for the device


@dataclass(frozen=True)
class DeviceLimits:
    memory_bytes_per_s: float
    macs_per_s: float
    link_bytes_per_s: float


def measure_device_limits(device: Device, dtype: torch.dtype, size: int, seconds: float) -> DeviceLimits:
    """From PyTorch's own copies of `size` bytes, and its products of square matrices."""
    source, target = (device.reserve([size]).fill_(1) for _ in range(2))
    host = open_link(str(device.place), False).buffer(size, torch.uint8)
    side = int(size**0.5) // 256 * 64
    matrix = torch.randn(side, side, device=device.place, dtype=dtype)
    works = (
        _waiting(device, lambda: target.copy_(source), 2 * size),
        _waiting(device, lambda: matrix @ matrix, side**3),
        _waiting(device, lambda: target.copy_(host, non_blocking=device.is_cuda), size, 1),
    )
    return DeviceLimits(*(rates([work], seconds)[0] for work in works))


@contextmanager
def device_works(gpu: Gpu | None, sample: ExpertSample) -> Iterator[dict[str, Transfer]]:
    """With no `gpu`, torch on the CPU stands for one."""
    device = Device(gpu.device if gpu else "cpu")
    dtype = torch.float32 if gpu is None else torch.bfloat16 if gpu.bf16 else torch.float16
    kernels = kernels_for(device, dtype)
    link, source = open_link(str(device.place), kernels.capturable), torch.from_numpy(sample.blobs)
    count = max(sample.routed, min(len(source), gpu.free // 2 // source.shape[1]) if gpu else len(source))
    step, routes = sample.routed * source.shape[1], itertools.cycle(sample.routes.tolist())
    with device.at_work():
        slots, pageable = source[:count].to(device.place, copy=True), source[: count // 4 + sample.routed].clone()
        on_device = torch.from_numpy(sample.routes).to(device.place)
        moves = torch.stack([on_device, torch.arange(sample.routed).to(on_device).expand_as(on_device)], 1)
        every_move, unpinned = itertools.cycle(moves), itertools.cycle(pageable)

        shapes = zip(sample.packed.parts, sample.packed.projections, strict=True)
        gate, up, down = (Packed.of(matrix, p.weight.rows, p.weight.columns, at) for (matrix, at), p in shapes)
        weights, x = ExpertWeights(gate, up, down, slots), torch.randn(1, sample.width).to(device.place, dtype)
        chosen, shares = (on_device % count).split(1), torch.ones(1, sample.routed, device=device.place)

        def compute() -> None:
            for each in chosen:
                kernels.experts(x, each, shares, weights, sample.op.gating, sample.op.weigh_inputs)

        compute()
        # As a graph, since Python takes longer to launch these kernels than a GPU does to run them.
        recorder = recorders_for(device, kernels)
        works = {
            "experts_gpu": _waiting(device, recorder()(compute) if recorder else compute, step * len(chosen), 1),
            "pcie_pageable": _waiting(device, lambda: link.copy([(slots[0], next(unpinned))]), source.shape[1]),
        }
        if not link.pin(sample.blobs):
            log.warning("The system refused to pin memory, so only pageable copies are measured.")
            yield works
            return
        works["pcie_pinned"] = _waiting(
            device, lambda: link.copy([(slots[to], source[at]) for to, at in enumerate(next(routes))]), step
        )
        if link.gathers:
            works["pcie_gather"] = _waiting(
                device, lambda: link.gather(source, next(every_move), sample.routed, slots), step
            )
        try:
            yield works
        finally:
            link.release()
            link.unpin(sample.blobs)


def _waiting(device: Device, launch: Callable[[], object], amount: int, launches: int = _LAUNCHES) -> Transfer:
    def work() -> int:
        with device.current():
            for _ in range(launches):
                launch()
            device.synchronize()
        return launches * amount

    return work
