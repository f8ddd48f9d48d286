"""Which matrices of an operation a device holds as one. It does not import torch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from stoker._native import PANEL_ROWS
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.graph.ops.products import GatedLinear, Linear
from stoker.graph.program import Op, Projection


def joinable(projections: Sequence[Projection], wide: Sequence[bool]) -> list[list[int]]:
    """The indexes of those that can be one product. Only whole panels join, which keeps each result aligned."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, (each, fp32) in enumerate(zip(projections, wide, strict=True)):
        kind = each.weight.format, each.weight.row_scales is None, fp32
        groups[index if each.weight.rows % PANEL_ROWS else kind].append(index)
    return list(groups.values())


def joined(parts: Sequence[Projection]) -> Projection:
    """Their rows, one after another."""
    if len(parts) == 1:
        return parts[0]
    weights = [part.weight for part in parts]
    spans = list(pairwise(accumulate((each.rows for each in weights), initial=0)))

    def read(start: int, stop: int) -> Bytes:
        within = ((max(start, first) - first, min(stop, end) - first) for first, end in spans)
        return np.concatenate([each.read(a, b) for each, (a, b) in zip(weights, within, strict=True) if a < b])

    def terms(given: Sequence[Floats | None]) -> Floats | None:
        filled = [np.zeros(w.rows, np.float32) if own is None else own for w, own in zip(weights, given, strict=True)]
        return None if all(own is None for own in given) else np.concatenate(filled)

    first, scales = weights[0], terms([each.row_scales for each in weights])
    weight = Weight(first.name, first.format, (spans[-1][1], first.columns), read, scales, first.column_order)
    return Projection(parts[0].name, weight, terms([part.bias for part in parts]))


def unfuse_mixed_orders(op: Op) -> list[Op]:
    """A pass: projections that store their columns in different orders cannot share one input."""
    if not isinstance(op, Linear | GatedLinear):
        return [op]
    orders = [projection.weight.column_order for projection in op.projections]
    if len({None if order is None else order.tobytes() for order in orders}) == 1:
        return [op]
    linear, *rest = op.unfused() if isinstance(op, GatedLinear) else (op,)
    parts = zip(linear.outputs, op.projections, strict=True)
    return [*(Linear(op.inputs, (output,), (projection,)) for output, projection in parts), *rest]
