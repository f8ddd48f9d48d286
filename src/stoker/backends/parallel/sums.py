"""One rank's all-reduces, and how it keeps the others from waiting for ever when its own step fails."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.backends.parallel.group import Reduce
from stoker.backends.runner import Batch
from stoker.errors import EngineError
from stoker.graph.program import AllReduce, Op, Program

# When a collective breaks, the links say within this time which rank has died, and that is the better message.
_VERDICT_SECONDS = 0.5


class Sums:
    """`barrier` is passed before the first, since ranks may finish loading further apart than a collective waits."""

    def __init__(self, shard: Program, reduce: Reduce, device: torch.device, barrier: Callable[[], None]) -> None:
        self._ops = [op for op in shard.body if isinstance(op, AllReduce)]
        self._reduce, self._device = reduce, device
        self._barrier: Callable[[], None] | None = barrier
        self._types: dict[Op, torch.dtype] = {}
        self._issued = 0  # in this step, by Python
        # A graph's replay calls no Python, so the device counts the steps that have reached their first sum.
        self._begun = torch.zeros((), dtype=torch.int64, device=device)
        self._steps = 0

    def __call__(self, op: Op, x: Tensor) -> Tensor:
        if self._barrier:
            self._barrier()
            self._barrier = None
        self._types[op] = x.dtype
        x = x.contiguous()
        if op is self._ops[0]:
            self._begun.add_(1)
        try:
            self._reduce(x)
        except RuntimeError as error:
            time.sleep(_VERDICT_SECONDS)
            raise EngineError(f"a sum over the ranks failed: {str(error).splitlines()[0]}") from None
        self._issued += 1
        return x

    def begin_step(self) -> None:
        if not self._steps:
            self._begun.zero_()  # of the warm-up
        self._steps += 1
        self._issued = 0

    def finish_failed_step(self, batch: Batch, replayed: bool) -> bool:
        """Gives zeros to the sums that are left. Returns false if the ranks cannot be brought back in step."""
        if replayed:
            return int(self._begun) == self._steps
        rows = sum(len(chunk.tokens) for chunk in batch.chunks)
        wanted = max(1, len(set(batch.rows)))
        for op in self._ops[self._issued :]:
            shape = wanted if op.inputs[0].wanted else rows, op.inputs[0].width
            self(op, torch.zeros(shape, dtype=self._types[op], device=self._device))
        return True
