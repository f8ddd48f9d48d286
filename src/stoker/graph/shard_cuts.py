"""Which columns of which values a rank computes. The cuts follow from the dataflow, so no family declares any."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Weight
from stoker.errors import ConfigError
from stoker.graph.program import (
    Attention,
    CausalConv,
    DeltaRule,
    Gate,
    GatedLinear,
    Linear,
    Op,
    RmsNorm,
    Rope,
    ScaleByPosition,
    Value,
)

Columns = NDArray[np.intp]

_ALIGNED = 32  # float matrices may be cut anywhere, but kernels are quickest on multiples of this


class CannotShard(ConfigError):
    """The model's shapes do not divide among that many ranks."""


def share(count: int, place: int, places: int) -> range:
    """One of `places` runs that cover `count` things and differ by at most one."""
    return range(count * place // places, count * (place + 1) // places)


def grain(weight: Weight, size: int) -> int | None:
    """The step in which its stored columns can be dealt to `size` ranks, if there are enough blocks."""
    steps = math.lcm(weight.format.block_size, _ALIGNED), weight.format.block_size
    return next((step for step in steps if weight.columns % step == 0 and weight.columns >= step * size), None)


def own_columns(ops: Sequence[Op], rank: int, size: int) -> dict[Value, Columns]:
    """In ascending order, for each value that is cut.

    Attention, the delta rule and gates choose their cuts. Those spread through the operations that treat each head or
    column by itself, and end at matrices.
    """
    neighbours: defaultdict[Value, list[Value]] = defaultdict(list)
    for values in map(_cut_alike, ops):
        for value in values:
            neighbours[value] += values
    readers = {op.inputs[0]: op.projections[0].weight for op in ops if isinstance(op, Linear)}
    own: dict[Value, Columns] = {}
    turns: Counter[type] = Counter()
    # Heads come first, as a gate on their output must follow their cut.
    for op in sorted(ops, key=lambda op: not isinstance(op, Attention | DeltaRule)):
        # Layers take turns at the larger shares, which evens out weights and caches.
        place = (rank + turns[type(op)]) % size
        if isinstance(op, Attention | DeltaRule):
            pending = list(_head_cuts(op, place, size))
        elif isinstance(op, GatedLinear | Gate) and op.outputs[0] in readers and op.outputs[0] not in own:
            pending = [(op.outputs[0], _inner_cut(readers[op.outputs[0]], place, size))]
        else:
            continue
        turns[type(op)] += 1
        while pending:
            value, columns = pending.pop()
            if value not in own:
                own[value] = columns
                pending += ((each, columns) for each in neighbours[value])
    return own


def _cut_alike(op: Op) -> tuple[Value, ...]:
    if isinstance(op, RmsNorm | Rope | ScaleByPosition | CausalConv):
        return op.inputs[0], op.outputs[0]
    if isinstance(op, Gate):
        return tuple(value for value in (*op.inputs, *op.outputs) if value.width == op.outputs[0].width)
    return ()


def _head_cuts(op: Attention | DeltaRule, place: int, size: int) -> Iterator[tuple[Value, Columns]]:
    """Groups of heads share keys. A rank takes whole groups or, when they are too few, part of one."""
    if isinstance(op, Attention):
        shared, heads, groups = op.inputs[1:], op.inputs[0].width // op.head_size, op.inputs[1].width // op.head_size
    else:
        shared, heads, groups = op.inputs[:2], len(op.decay_rates), op.inputs[1].width // op.key_size
    if heads < size:
        raise CannotShard(f"a layer's {heads} heads cannot be shared by {size} ranks")
    each = heads // groups
    if groups >= size:
        own_groups = share(groups, place, size)
        own_heads = range(own_groups.start * each, own_groups.stop * each)
    else:
        group, team = next((g, team) for g in range(groups) if place in (team := share(size, g, groups)))
        part = share(each, team.index(place), len(team))
        own_groups, own_heads = range(group, group + 1), range(group * each + part.start, group * each + part.stop)
    for value in (*op.inputs, *op.outputs):
        run, width = (own_groups, value.width // groups) if value in shared else (own_heads, value.width // heads)
        yield value, np.arange(run.start * width, run.stop * width)


def _inner_cut(down: Weight, place: int, size: int) -> Columns:
    """A gated MLP's inner columns are interchangeable, so they follow the stored blocks of its down projection."""
    if down.columns < size:
        raise CannotShard(f"the {down.columns} columns of {down.name} cannot be shared by {size} ranks")
    step = grain(down, size) or (_ALIGNED if down.columns >= _ALIGNED * size else 1)
    run = share(down.columns // step, place, size)
    stored = np.arange(run.start * step, run.stop * step)
    return stored if down.column_order is None else np.sort(down.column_order[stored]).astype(np.intp)
