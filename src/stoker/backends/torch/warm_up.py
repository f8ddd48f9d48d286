"""Steps before the first request: every kernel is compiled, every graph captured, and the largest step tried."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stoker.backends.runner import Adjustments, Batch, Chunk, Readout, Sampling
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.runner import TorchRunner


def warm_up(runner: TorchRunner, compiles: bool, begin_step: Callable[[int, bool], None]) -> None:
    """It writes over the first slot of each pool. Kernels that compile specialise on sizes by powers of two."""
    bounds = runner.bounds
    rows, runs = min(bounds.rows, bounds.context), bounds.sequences
    shapes = [_filling(bounds.rows, rows)]
    if compiles:
        shapes += ([size] for size in _sizes(rows - 1))
        shapes += ([1] * size for size in _sizes(runs)[:-1])
        shapes += ([1] * (size - 2) + [2] for size in _sizes(min(runs + 1, bounds.rows)) if size > 2 and rows > 1)
        shapes += ([1, size - 1] for size in _sizes(rows) if size > 3)
    for counts in shapes:
        begin_step(sum(counts), max(counts) == 1)
        runner.run_body(_chunks(counts, bounds), range(sum(counts)))
    for size in runner.graph_rows[::-1]:  # the others fit in the largest's memory
        begin_step(size, True)
        runner.capture(size)
    for batch in _sampling(runner, compiles) if runner.has_head else ():
        begin_step(1, True)
        runner.step(batch)


def _sampling(runner: TorchRunner, compiles: bool) -> Iterator[Batch]:
    """With every option, as CUDA loads even a kernel of torch's only when it is first used."""
    allowed, adjustments = np.full(-(-runner.vocab_size // 32), -1, np.int32), Adjustments({0: 1}, 1.1, [0], {0: 1})
    for top_k, count in ((0, runner.head_rows), (20, 1)):
        readout = Readout(0, Sampling(1, top_k, 0.9, 0.01, 0.5), 1, adjustments, allowed)
        yield Batch(_chunks([1], runner.bounds), [readout] * count)
    for count in _sizes(runner.head_rows) if compiles else ():
        yield Batch(_chunks([1], runner.bounds), [Readout(0, Sampling(0, 0, 1, 0, 0))] * count)


def _sizes(most: int) -> list[int]:
    """Both ends of each stretch between two powers of two, largest first."""
    edges = {size for bit in range(most.bit_length()) for size in (1 << bit, (1 << bit) + 1)} | {most}
    return sorted((size for size in edges if 0 < size <= most), reverse=True)


def _filling(total: int, most: int) -> list[int]:
    return [min(most, total - start) for start in range(0, total, most)]


def _chunks(counts: Sequence[int], bounds: Bounds) -> list[Chunk]:
    groups = len(bounds.layout.reaches)
    return [Chunk([0] * count, 0, [[0] * bounds.layout.pages(count)] * groups, state=0) for count in counts]
