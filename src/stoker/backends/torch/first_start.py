"""The check of a model's kernels and graphs against their references, on the card that is to run them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from stoker.backends.runner import Chunk
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.guard import TOLERANCES, GuardedKernels, row_error
from stoker.backends.torch.runner import TorchRunner
from stoker.backends.torch.triton.samples import Samples
from stoker.planning.limits import LONG_RUN, GraphShape
from stoker.planning.tiles import WARM_UP_ROWS

BeginStep = Callable[[int, bool], None]
"""Takes a step's rows, and whether it only decodes."""

_SEQUENCES = 3


def check_kernels(runner: TorchRunner, guard: GuardedKernels, begin_step: BeginStep) -> None:
    """Runs a step of each size that has kernels of its own, each going on from the last. The guard does the rest."""
    bounds = runner.bounds
    steps = [[rows] for rows in WARM_UP_ROWS[::-1]] + [[1] * _SEQUENCES, [1, 40, 2], [LONG_RUN, 1]]
    traffic = _Traffic(bounds, sum(map(max, steps)))
    with guard.comparing(traffic.pages, traffic.sequences):
        for counts in steps:
            chunks = traffic.chunks(counts)
            rows = sum(len(chunk.tokens) for chunk in chunks)
            begin_step(rows, rows == len(chunks))
            runner.run_eagerly(chunks)
        if runner.has_head:
            with runner.device.at_work():
                logits, edits, draws = Samples(runner.device.place, torch.float32).sampling(runner.vocab_size)
                guard.kernels.adjust(logits, edits)
                guard.kernels.draw(logits, draws)


def graph_is_right(runner: TorchRunner, shape: GraphShape, dtype: torch.dtype, exact: bool) -> bool:
    """Whether its replay gives what single launches do. It is not `exact` where the CPU may take some experts."""
    chunks = _Traffic(runner.bounds, shape.run_tokens).chunks([shape.run_tokens, 1, 1], shape.rows)
    rows = sum(len(chunk.tokens) for chunk in chunks)
    with runner.device.at_work():
        # The replay goes first, so that it cannot pass on what the launches left in the cache.
        replayed = runner.run_body(chunks, shape, replay=True)[:rows].clone()
        return row_error(replayed, runner.run_body(chunks, shape)[:rows]) <= (TOLERANCES[dtype] if exact else 0.7)


class _Traffic:
    """A few sequences of random tokens, in the first slots of each pool. One that has no more room starts again."""

    def __init__(self, bounds: Bounds, longest: int) -> None:
        layout, self._bounds, self._random = bounds.layout, bounds, np.random.default_rng(longest)
        self.sequences = min(_SEQUENCES, bounds.sequences, bounds.rows, *bounds.slots)
        page_slots = bounds.slots[: len(layout.reaches)]
        each = min([layout.pages(longest), *(slots // self.sequences for slots in page_slots)])
        self.pages, self._room = each * self.sequences, min(each * layout.page_tokens, bounds.context)
        self._lengths = [0] * self.sequences

    def chunks(self, counts: Sequence[int], rows: int | None = None) -> list[Chunk]:
        chunks, left = [], rows or self._bounds.rows
        for sequence, wanted in enumerate(counts[: self.sequences]):
            if count := min(wanted, self._room, max(left - len(counts[sequence + 1 :]), min(left, 1))):
                start = self._lengths[sequence] if self._lengths[sequence] + count <= self._room else 0
                tokens = self._random.integers(self._bounds.vocabulary, size=count).tolist()
                tables = [range(sequence, self.pages, self.sequences)] * len(self._bounds.layout.reaches)
                chunk = Chunk(tokens, start, tables, sequence)
                if self._bounds.vocabulary == 1:  # a later stage, which is given the residual stream
                    chunk.tokens = [-1] * count
                    chunk.embeddings = self._random.standard_normal((count, self._bounds.width), np.float32)
                chunks.append(chunk)
                self._lengths[sequence], left = start + count, left - count
        return chunks
