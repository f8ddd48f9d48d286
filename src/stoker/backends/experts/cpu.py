"""Computing some of a step's experts with the native kernels, from the blobs that are also copied to devices."""

import numpy as np

from stoker import _native
from stoker.backends.experts.policy import Ints
from stoker.checkpoint.weight import Floats
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import ExpertStore, PackedExperts
from stoker.system.memory import untouched

_MOST_USES = 1024
_NO_ROWS, _NO_TABLES, _NO_SNAPSHOTS = (np.empty(shape, np.int32) for shape in (0, (0, 1, 0), (0, 2)))


class CpuExperts:
    """Each use of an expert becomes a row of its own, so any subset of them can be computed. Layers share buffers."""

    def __init__(self, pool: _native.ThreadPool, isa: str, width: int) -> None:
        self._plan = _native.Plan(pool, isa)
        self._arrays = [untouched(4 * _MOST_USES * n).view(np.float32).reshape(-1, n) for n in (width, 2, width)]
        self._buffers = [self._plan.buffer(array, False) for array in self._arrays]
        self._tokens = np.zeros(_MOST_USES, np.int32)

    def add(self, op: Experts, experts: PackedExperts, store: ExpertStore) -> int:
        """Returns the layer's number."""
        x, routes, out = self._buffers
        bound = self._plan.expert_store(experts.parts, store.blobs, store.slots)
        self._plan.experts(x, routes, bound, op.gating.native(), op.weigh_inputs, out, None)
        return self._plan.size - 1

    def __call__(self, layer: int, x: Floats, chosen: Ints, shares: Floats, out: Floats) -> None:
        """An expert of -1 adds nothing."""
        inputs, routes, results = self._arrays
        out[:] = 0
        every_row, every_rank = np.nonzero(chosen >= 0)
        for first in range(0, len(every_row), _MOST_USES):
            rows, ranks = every_row[first : first + _MOST_USES], every_rank[first : first + _MOST_USES]
            uses = len(rows)
            inputs[:uses], routes[:uses, 0], routes[:uses, 1] = x[rows], chosen[rows, ranks], shares[rows, ranks]
            chunk = np.array([(0, uses, 0, -1, -1, 1)], np.int32)
            self._plan.run(self._tokens[:uses], chunk, _NO_ROWS, _NO_TABLES, _NO_SNAPSHOTS, None, layer, layer + 1)
            for row, result in zip(rows.tolist(), results, strict=False):
                out[row] += result
