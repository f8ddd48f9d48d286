"""How much each column of each matrix matters: the mean square of its input, on some text."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker.backends.runners import load_runner
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.errors import ModelError
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.products import GatedLinear, Linear, Tally
from stoker.graph.program import Op, Program
from stoker.system.progress import Progress
from stoker.tools.corpus import chunk_logits

Importance = dict[tuple[str, int], Floats]
"""By projection name and expert, which is 0 for an ordinary projection."""

Sums = NDArray[np.float64]

_PRIOR_TOKENS = 32
# As a share of the median: no column is given up because this text happens not to use it.
_FLOOR = 0.02


def calibrate(config: Config, program: Program, runs: Sequence[Sequence[int]], progress: Progress) -> Importance:
    tallies: dict[Op, Sums] = {}

    def tallied(op: Op) -> list[Op]:
        if isinstance(op, Linear | GatedLinear):
            tallies[op] = np.zeros(1 + op.inputs[0].width)
            return [Tally(op.inputs, (), tallies[op]), op]
        if isinstance(op, Experts):
            gate = op.projections[0].weight
            tallies[op] = np.zeros((op.count, 2 + gate.columns + gate.rows))
            return [replace(op, tallies=tallies[op])]
        return [op]

    runner, _ = load_runner(
        replace(config, max_model_len=len(runs[0]), device="cpu", backend="native"), program.rewrite(tallied)
    )
    for sums in tallies.values():
        sums[:] = 0  # loading ends with a trial step
    with progress("Calibrating", len(runs)) as advance:
        for tokens in runs:
            deque(chunk_logits(runner, tokens, range(len(tokens)), config.step_tokens), maxlen=0)
            advance(1)
    if not all(np.isfinite(sums).all() for sums in tallies.values()):
        raise ModelError("its activations on the calibration text are not finite")
    importance: Importance = {}
    for op, sums in tallies.items():
        if isinstance(op, Experts):
            importance.update(_of_experts(op, sums))
        elif isinstance(op, Linear | GatedLinear):
            importance.update({(each.name, 0): _normalized(sums[1:]) for each in op.projections})
    return importance


def _of_experts(op: Experts, tallies: Sums) -> Iterator[tuple[tuple[str, int], Floats]]:
    """A rarely routed expert leans on a prior: the layer's inputs, and equal importance for its own inner columns."""
    width = op.inputs[0].width
    counts, inputs, inner = tallies[:, 0], tallies[:, 1 : 1 + width], tallies[:, 2 + width :]
    usual = inputs.sum(0) / counts.sum()
    for expert, count in enumerate(counts):
        gate, up, down = op.projections[3 * expert : 3 * expert + 3]
        own = _normalized(inputs[expert] + _PRIOR_TOKENS * usual)
        yield (gate.name, expert), own
        yield (up.name, expert), own
        yield (down.name, expert), _normalized(inner[expert] + _PRIOR_TOKENS * inner[expert].mean() / max(count, 1))


def _normalized(sums: Sums) -> Floats:
    """The floor follows the median, since a few columns can be thousands of times the rest."""
    floored = sums + _FLOOR * (np.median(sums) or sums.mean() or 1)
    return np.asarray(floored / floored.mean(), np.float32)
