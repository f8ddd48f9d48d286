"""Steps before the first request: every kernel is compiled, every graph captured, and the largest step tried."""

from collections.abc import Iterator, Sequence

import numpy as np

from stoker.backends.runner import Batch, Chunk, History, Penalties, Readout, Sampling
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.first_start import BeginStep
from stoker.backends.torch.runner import TorchRunner
from stoker.planning.tiles import WARM_UP_ROWS


def run_each_size(runner: TorchRunner, compiles: bool, begin_step: BeginStep) -> None:
    """It writes over the first slot of each pool."""
    bounds = runner.bounds
    for rows in _sizes(bounds.rows, compiles):
        counts = [min(bounds.context, rows - start) for start in range(0, rows, bounds.context)]
        begin_step(rows, max(counts) <= 1 + bounds.guesses)
        runner.run_body(_chunks(counts, bounds))


def capture_graphs(runner: TorchRunner, begin_step: BeginStep) -> None:
    for shape in runner.graph_shapes[::-1]:  # the others fit in the largest's memory
        begin_step(shape.rows, shape.run_tokens <= 1 + runner.bounds.guesses)
        runner.capture(shape)


def run_sampler(runner: TorchRunner, compiles: bool, begin_step: BeginStep) -> None:
    for batch in _sampling(runner, compiles) if runner.has_head else ():
        begin_step(1, True)
        runner.step(batch)


def _sampling(runner: TorchRunner, compiles: bool) -> Iterator[Batch]:
    """With every option, as CUDA loads even a kernel of torch's only when it is first used."""
    allowed = np.full(-(-runner.vocab_size // 32), -1, np.int32)
    penalties = Penalties(1, 1, 1.1, History(np.zeros(1, np.int32), [0]))
    for top_k, count in ((0, runner.head_rows), (20, 1)):
        readout = Readout(0, Sampling(1, top_k, 0.9, 0.01, 0.5), 1, {0: 1}, penalties, allowed)
        yield Batch(_chunks([1], runner.bounds), [readout] * count)
    for count in _sizes(runner.head_rows, compiles):
        chunks = _chunks([1], runner.bounds)
        chunks[0].drawn = 0
        yield Batch(chunks, [Readout(0, Sampling(0, 0, 1, 0, 0))] * count)


def _sizes(most: int, compiles: bool) -> list[int]:
    """Largest first, so that the others reuse its memory."""
    return [most, *(size for size in WARM_UP_ROWS[::-1] if compiles and size < most)]


def _chunks(counts: Sequence[int], bounds: Bounds) -> list[Chunk]:
    groups = len(bounds.layout.reaches)
    return [Chunk([0] * count, 0, [[0] * bounds.layout.pages(count)] * groups, state=0) for count in counts]
