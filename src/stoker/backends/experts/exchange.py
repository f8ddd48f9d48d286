"""What passes between a device and the host within a layer, and how long each side took."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import Link, Mark
from stoker.backends.experts.policy import Ints
from stoker.backends.experts.split import Cost


class Exchange:
    """Its buffers serve every layer. Each layer first waits for a download, and so for all that used them before."""

    def __init__(self, link: Link, rows: int, width: int, routed: int, experts: int) -> None:
        self.link = link
        self._inputs = link.buffer(rows * (width + routed), torch.float32)
        self._indexes = link.buffer(2 * (rows * routed + experts), torch.int32)
        self._result = link.buffer(rows * width, torch.float32)
        self._step: list[tuple[Cost, int, int, float | tuple[Mark, Mark]]] = []
        self._unread: deque[tuple[Cost, int, int, float | tuple[Mark, Mark]]] = deque()

    def download(self, *tensors: Tensor) -> tuple[Mark, list[Tensor]]:
        """Floats become fp32. The results are good once the host has waited for the mark."""
        left, copies = {True: self._inputs, False: self._indexes}, []
        for tensor in tensors:
            floats, size = tensor.is_floating_point(), tensor.numel()
            copies.append((left[floats][:size].view(tensor.shape), tensor.float() if floats else tensor))
            left[floats] = left[floats][size:]
        return self.link.download(copies), [target for target, _ in copies]

    def on_cpu(self, layer: Layer, x: Tensor, chosen: Ints, shares: Tensor) -> Tensor:
        """From downloaded inputs to a result on the device."""
        out = self._result[: x.numel()].view(x.shape)
        layer.on_cpu(x, chosen, shares, out)
        result = torch.empty_like(out, device=self.link.device)
        self.link.copy([(result, out)])
        return result

    def note(self, cost: Cost, experts: int, extra: int, took: float | tuple[Mark, Mark]) -> None:
        self._step.append((cost, experts, extra, took))

    def begin_step(self) -> None:
        """A step that never ended was a warm-up or a failure, and its times say nothing."""
        self._step = []

    def end_step(self) -> None:
        """Times that the device has not reached yet are left for a later step."""
        self._unread += self._step
        self._step = []
        while self._unread:
            cost, experts, extra, took = self._unread[0]
            seconds = self.link.seconds(*took) if isinstance(took, tuple) else took
            if seconds is None:
                break
            cost.record(experts, extra, seconds)
            self._unread.popleft()


def distinct(chosen: Ints) -> int:
    return int(np.count_nonzero(np.bincount(chosen.ravel() + 1)[1:]))
