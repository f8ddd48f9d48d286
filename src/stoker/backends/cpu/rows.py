"""Runs a program that takes one sequence of rows to another, outside any engine."""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.backends.cpu.lowering import Resources, Segment
from stoker.checkpoint.weight import Floats
from stoker.graph.cache import CacheMap
from stoker.graph.joining import unfuse_mixed_orders
from stoker.graph.packing import Packer
from stoker.graph.program import Input, Program

# The pool's lock is not fair: without a pause, an engine that waits for it would not get its turn.
_TURN_SECONDS, _PAUSE_SECONDS = 0.02, 0.0003


class NativeRows:
    """For up to `rows` rows. It shares `pool` with engines, and lets them in between its operations."""

    def __init__(self, program: Program, rows: int, pool: _native.ThreadPool) -> None:
        program, packer = program.rewrite(unfuse_mixed_orders), Packer()
        inputs = [op.outputs[0] for op in program.body if isinstance(op, Input)]
        resources = Resources(pool, _native.instruction_sets()[0], packer, CacheMap(program), (), _no_experts)
        self._segment = Segment(program.body, [*inputs, program.hidden], rows, resources)
        *self._inputs, self._output = (self._segment.arrays[each] for each in (*inputs, program.hidden))
        packer.fill(pool.threads)

    def __call__(
        self, inputs: Sequence[Floats], positions: NDArray[np.int32] | None, check: Callable[[], None]
    ) -> Floats:
        """`positions` are rope's, [3, row]. `check` is called between operations, and may raise to give up."""
        count, plan = len(inputs[0]), self._segment.plan
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[:count] = given
        tokens, chunks = np.zeros(count, np.int32), np.array([(0, count, 0, -1, -1, 0)], np.int32)
        wanted, tables, snapshots = np.empty(0, np.int32), np.empty((0, 1, 0), np.int32), np.empty((0, 2), np.int32)
        turn_ends = time.monotonic() + _TURN_SECONDS
        for index in range(plan.size):
            check()
            plan.run(tokens, chunks, wanted, tables, snapshots, positions, index, index + 1)
            if time.monotonic() > turn_ends:
                time.sleep(_PAUSE_SECONDS)
                turn_ends = time.monotonic() + _TURN_SECONDS
        return self._output[:count].copy()


def _no_experts(*_: object) -> NoReturn:
    raise TypeError("experts need an engine")
