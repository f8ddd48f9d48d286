"""The logits of a few tokens, from those rows of the output head alone. It runs on the host, whatever the back end."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from stoker import _native
from stoker.backends.cpu.lowering import Resources, Segment
from stoker.backends.cpu.runner import run_head
from stoker.backends.cpu.threads import shared_pool
from stoker.checkpoint.weight import Bytes, Floats
from stoker.graph.cache import CacheMap
from stoker.graph.ops.products import Linear, LowRank
from stoker.graph.packing import Packer
from stoker.graph.program import Columns, Op, Program, Projection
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
    narrowed = {value: value.like(len(token_ids)) for op in program.head for value in op.outputs}
    logits, rows = narrowed[program.logits], np.array(token_ids)

    def narrow(op: Op) -> Op:
        inputs, outputs = (tuple(narrowed.get(value, value) for value in side) for side in (op.inputs, op.outputs))
        if isinstance(op, LowRank):
            op = replace(op, adapters=tuple(pair and (pair[0], _rows(pair[1], rows)) for pair in op.adapters))
        elif isinstance(op, Linear):
            op = op.map(partial(_rows, rows=rows))
        return replace(op, inputs=inputs, outputs=outputs)

    packer = Packer(_SmallPages())
    resources = Resources(shared_pool(1), _native.instruction_sets()[0], packer, CacheMap(program), (), NotImplemented)
    head = Segment([narrow(op) for op in program.head], [program.hidden, logits], 1, resources)
    packer.fill(1)
    return head, head.arrays[logits][0]


def _rows(projection: Projection, rows: Columns) -> Projection:
    return replace(projection.take(rows), weight=projection.weight.read_rows(rows))
