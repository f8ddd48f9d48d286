"""What every rank does alike: load its shard, and run a step on it."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from stoker.backends import staged
from stoker.backends.parallel.group import Reduce, join_group
from stoker.backends.runner import Batch, Chunk, Reading, Readout
from stoker.backends.torch.kernels import Handler
from stoker.config import Config
from stoker.errors import EngineError
from stoker.graph.ops.ranks import AllReduce
from stoker.graph.program import Op, Program
from stoker.planning.plan import Placement
from stoker.system.progress import Progress, no_progress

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


def kernel_identity(config: Config, placement: Placement) -> dict[str, str]:
    """Ranks with different kernels would warm up and capture different steps."""
    kernels = staged.kernel_set(placement.stages[0].device, placement.dtype) if config.triton else "reference"
    return {
        "PyTorch's version": torch.__version__.partition("+")[0],
        "the set of kernels": kernels,
        "--cuda-graphs": str(config.cuda_graphs),
    }


class Rank:
    def __init__(
        self,
        config: Config,
        shard: Program,
        placement: Placement,
        rank: int,
        store: Store,
        address: str,
        barrier: Callable[[], None],
        progress: Progress = no_progress,
    ) -> None:
        device = torch.device(placement.stages[0].device)
        self.transport = "NCCL" if device.type == "cuda" else "gloo"
        self._store = store  # which on rank 0 serves the others
        try:
            reduce = join_group(store, rank, config.tensor_parallel_size, device, address, config.nnodes == 1)
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise EngineError(f"the ranks could not be joined over {self.transport}: {cause}") from None
        self._sums = Sums(shard, reduce, device, barrier)
        handlers: dict[type[Op], Handler] = {AllReduce: Handler(self._sums, capturable=device.type == "cuda")}
        self.runner = staged.load_staged(config, shard, placement, progress, handlers=handlers)
        # The CPU has no warm-up, and the sums must have met the barrier and seen their types.
        first = Chunk([0], 0, [[0]] * len(self.runner.layout.reaches), state=0)
        self.runner.step(Batch([first], [Readout(0, 0)]))

    def step(self, batch: Batch) -> list[Reading]:
        """After any error but an `EngineError`, this rank has still made all of the step's collectives."""
        self._sums.begin_step()
        try:
            return self.runner.step(batch)
        except EngineError:
            raise
        except Exception as error:
            recovered = False
            with suppress(RuntimeError):  # there is not even room for zeros
                recovered = self._sums.finish_failed_step(batch, self.runner.replays(batch.chunks))
            if recovered:
                raise
            raise EngineError(f"{error}, at a point where the other ranks cannot go on without it") from error
