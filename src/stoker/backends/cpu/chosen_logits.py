"""The logits of a few tokens, from those rows of the output head alone. It runs on the host, whatever the back end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from stoker import _native
from stoker.backends.cpu.lowering import Resources, Segment
from stoker.backends.cpu.runner import run_head, shared_pool
from stoker.checkpoint.weight import Bytes, Floats
from stoker.graph.cache import CacheMap
from stoker.graph.ops.products import Linear, LowRank
from stoker.graph.packing import Packer
from stoker.graph.program import Op, Program, Projection, Value
from stoker.system.memory import Arena, untouched

_KEPT_HEADS = 32


class ChosenLogits:
    """The rows are read from the checkpoint when first asked for. They give the bits of the whole native head."""

    def __init__(self, program: Program) -> None:
        self._hidden, self._logits = program.hidden, program.logits
        self._head_for = lru_cache(_KEPT_HEADS)(partial(_small_head, replace(program, body=())))

    def __call__(self, hidden: Floats, token_ids: tuple[int, ...], adapter: int) -> Floats:
        head, logits = self._head_for(token_ids)
        head.arrays[self._hidden][0] = hidden
        run_head(head, [adapter])
        return logits.copy()


class _SmallPages(Arena):
    def take(self, size: int, alignment: int = 64) -> Bytes:
        return untouched(size)


def _small_head(program: Program, token_ids: tuple[int, ...]) -> tuple[Segment, Floats]:
    logits = Value(len(token_ids), program.logits.wanted)

    def narrow(op: Op) -> Op:
        if program.logits not in op.outputs:
            return op
        if isinstance(op, LowRank):
            pairs = tuple(pair and (pair[0], _rows(pair[1], token_ids)) for pair in op.adapters)
            return LowRank((op.inputs[0], logits), (logits,), pairs)
        assert isinstance(op, Linear)
        return Linear(op.inputs, (logits,), (_rows(op.projections[0], token_ids),))

    packer = Packer(_SmallPages())
    resources = Resources(shared_pool(1), _native.instruction_sets()[0], packer, CacheMap(program), (), NotImplemented)
    head = Segment([narrow(op) for op in program.head], [program.hidden, logits], 1, resources)
    packer.fill(1)
    return head, head.arrays[logits][0]


def _rows(projection: Projection, rows: Sequence[int]) -> Projection:
    """One read each, since `take` would read all that lies between them."""
    stored = np.concatenate([projection.weight.read(row, row + 1) for row in rows])
    taken = projection.take(np.array(rows))
    return replace(taken, weight=replace(taken.weight, read=lambda start, stop: stored[start:stop]))
