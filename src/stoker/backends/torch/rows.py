"""Runs a program that takes one sequence of rows to another, outside any engine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.backends.runner import Chunk
from stoker.backends.torch.batches import Bounds, Description
from stoker.backends.torch.device import Device
from stoker.backends.torch.guard import GuardedKernels
from stoker.backends.torch.kernels import Kernels
from stoker.backends.torch.lowering import DeviceResources, Lowering, execute
from stoker.backends.torch.weights import Uploader
from stoker.checkpoint.weight import Floats
from stoker.graph.cache import DeviceCacheMap
from stoker.graph.joining import unfuse_mixed_orders
from stoker.graph.program import Input, Program
from stoker.graph.schedule import wide_values

log = logging.getLogger("stoker")


class TorchRows:
    """As `NativeRows`. `threads` read its weights. Its first rows are also computed by the kernels' references."""

    def __init__(self, program: Program, rows: int, device: Device, kernels: Kernels, dtype: str, threads: int) -> None:
        program = program.rewrite(unfuse_mixed_orders)
        self._inputs = [op.outputs[0] for op in program.body if isinstance(op, Input)]
        self._output, self._device, cache = program.hidden, device, DeviceCacheMap(program, "f16")
        self._bounds = Bounds(cache.layout, (), 1, 0, rows, 1, rows)
        with device.at_work():
            kind = getattr(torch, dtype)
            self._unchecked = GuardedKernels(kernels, kind) if kernels.capturable else None
            kernels = self._unchecked.kernels if self._unchecked else kernels
            resources = DeviceResources(device, kernels, kind, Uploader(device, kind), cache, ())
            self._instructions = Lowering(resources, wide_values(program, dtype)).lower(program.body, self._output)
            resources.uploader.fill(threads)

    def __call__(
        self, inputs: Sequence[Floats], positions: NDArray[np.int32] | None, check: Callable[[], None]
    ) -> Floats:
        check()
        chunk = Chunk([0] * len(inputs[0]), 0, (), causal=False, rope_positions=positions)
        with self._device.at_work():
            step = Description([chunk], [], self._bounds).send(self._device)
            values = {value: self._device.constant(rows) for value, rows in zip(self._inputs, inputs, strict=True)}
            guard, self._unchecked = self._unchecked, None
            with guard.comparing(0, 0) if guard else nullcontext():
                execute(self._instructions, step, values)
            if guard and guard.wrong:
                names, place = ", ".join(sorted(guard.wrong)), self._device.place
                log.warning("On %s, %s differed from the reference, which now runs instead, more slowly.", place, names)
            return self._device.fetch(values[self._output].float())
