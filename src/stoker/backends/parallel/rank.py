"""What every rank does alike: load its shard, and run a step on it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch._C._distributed_c10d import Store

from stoker.backends import staged
from stoker.backends.parallel.group import join_group
from stoker.backends.parallel.sums import Sums
from stoker.backends.runner import Batch, Chunk, Reading, Readout
from stoker.backends.torch.kernels import Handler
from stoker.config import Config
from stoker.errors import EngineError
from stoker.graph.program import AllReduce, Op, Program
from stoker.planning.plan import Placement
from stoker.system.progress import Progress, no_progress


def kernel_identity(config: Config, placement: Placement) -> dict[str, str]:
    """Ranks with different kernels would warm up and capture different steps."""
    kernels = staged.kernel_set(placement.stages[0].device, placement.dtype) if config.triton else "twins"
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
