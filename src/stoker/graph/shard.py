"""The pass behind `--tensor-parallel-size`: one rank's part of a program."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Weight
from stoker.errors import ConfigError
from stoker.graph import program
from stoker.graph.program import (
    Attention,
    CausalConv,
    DeltaRule,
    Gate,
    GatedLinear,
    Linear,
    Op,
    Program,
    Projection,
    RmsNorm,
    Rope,
    ScaleByPosition,
    Value,
)

Columns = NDArray[np.intp]
_ALIGNED = 32  # float matrices may be cut anywhere, but kernels are quickest on multiples of this
__all__ = ["CannotShard", "shard_program"]
_FOLLOWER_HEAD_ROWS = 16
_TOLERATED_EXCESS = 1.25  # of the widest slice of an expert over an even one


# Which columns of which values a rank computes. The cuts follow from the dataflow, so no family declares any.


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


def shard_program(whole: Program, rank: int, size: int) -> Program:
    """Every rank computes the same `hidden`. Only rank 0 samples, so the others keep just a few rows of the head."""
    if size == 1:
        return whole
    if not whole.causal:
        raise CannotShard("an encoder cannot be cut among ranks")
    sharder = _Sharder(whole, rank, size)
    for op in whole.body:
        sharder.add(op)
    if rank == 0 or not whole.head:
        return replace(whole, body=tuple(sharder.ops))
    head = whole.projections()[-1].take(np.arange(min(_FOLLOWER_HEAD_ROWS, whole.logits.width)))
    logits = replace(whole.logits, width=head.weight.rows)
    return replace(
        whole, body=tuple(sharder.ops), head=(program.Linear((whole.hidden,), (logits,), (head,)),), logits=logits
    )


class _Sharder:
    """A value is whole, cut by columns, or partial: a term of a sum over ranks, which is put off until it is needed."""

    def __init__(self, whole: Program, rank: int, size: int) -> None:
        self.ops: list[Op] = []
        self._rank, self._size = rank, size
        self._own = own_columns(whole.body, rank, size)
        self._renamed = {value: replace(value, width=len(columns)) for value, columns in self._own.items()}
        self._partial: set[Value] = set()
        self._mixtures = 0

    def add(self, op: Op) -> None:
        stays_partial = self._keeps_partial(op)
        if not stays_partial:
            for value in op.inputs:
                self._reduce(value)
        inputs, outputs = (tuple(self._renamed.get(v, v) for v in values) for values in (op.inputs, op.outputs))
        local = replace(op, inputs=inputs, outputs=outputs)
        read, written = (self._own.get(values[0]) if values else None for values in (op.inputs, op.outputs))
        if isinstance(local, program.Experts):
            self.ops += self._experts(local)
            stays_partial = True
        elif isinstance(local, program.Linear) and read is not None and written is None:
            self.ops += self._by_columns(local, read)
            stays_partial = True
        elif isinstance(local, program.LowRank) and read is not None:
            pairs = tuple(pair and (_take_columns(pair[0], read), pair[1]) for pair in local.adapters)
            self.ops.append(replace(local, adapters=pairs))
        elif any(value in self._own for value in (*op.inputs, *op.outputs)):
            self.ops.append(self._by_rows(op, local))
        else:
            self.ops.append(local)
        if stays_partial:
            self._partial.update(op.outputs)

    def _keeps_partial(self, op: Op) -> bool:
        """Whether it is linear in its partial inputs, as with a shared expert that joins the routed ones."""
        partial = [value in self._partial for value in op.inputs]
        match op:
            case program.Add():
                return all(partial)
            case program.Gate():
                return partial == [False, True] and op.gating.activation != "clamped_swiglu"
            case program.LowRank():
                return op.inputs[0] in self._own
        return False

    def _reduce(self, value: Value) -> None:
        if value in self._partial:
            self._partial.remove(value)
            self._renamed[value] = replace(value)
            self.ops.append(program.AllReduce((value,), (self._renamed[value],)))

    def _by_rows(self, op: Op, local: Op) -> Op:
        """An operation whose outputs are cut."""
        cuts = [self._own.get(value) for value in op.outputs]
        columns = cuts[0] if cuts else None
        match local:
            case program.Linear() | program.GatedLinear() if op.inputs[0] not in self._own:
                pairs = zip(
                    local.projections, cuts * 2 if isinstance(local, program.GatedLinear) else cuts, strict=True
                )
                return replace(local, projections=tuple(each if cut is None else each.take(cut) for each, cut in pairs))
            case _ if columns is None:
                pass
            case program.LowRank():
                return replace(local, adapters=tuple(p and (p[0], p[1].take(columns)) for p in local.adapters))
            case program.CausalConv():
                return replace(local, taps=np.ascontiguousarray(local.taps[:, columns]))
            case program.Attention():
                heads = columns[:: local.head_size] // local.head_size
                return replace(local, sinks=None if local.sinks is None else local.sinks[heads])
            case program.DeltaRule():
                heads = self._own[op.inputs[3]]
                return replace(local, decay_rates=local.decay_rates[heads], decay_biases=local.decay_biases[heads])
            case program.RmsNorm() if columns[0] % len(local.weight) == len(columns) % len(local.weight) == 0:
                return local
            case program.Rope() | program.ScaleByPosition() | program.Gate():
                return local
        raise CannotShard(f"a {type(op).__name__} in this model needs values that are on other ranks")

    def _by_columns(self, op: program.Linear, own: Columns) -> Iterator[Op]:
        """Where a cut falls inside a quantisation block, both ranks keep the block, and pad their inputs with zeros."""
        for output, projection in zip(op.outputs, op.projections, strict=True):
            weight, x = projection.weight, op.inputs[0]
            order = np.arange(weight.columns) if weight.column_order is None else weight.column_order
            stored, block = np.argsort(order)[own], weight.format.block_size
            first, stop = int(stored.min()) // block * block, (int(stored.max()) // block + 1) * block
            if stop - first > len(own):
                x = replace(x, width=stop - first)
                yield program.Spread(op.inputs, (x,), np.searchsorted(np.sort(order[first:stop]), own))
            yield program.Linear((x,), (output,), (self._slice_columns(projection, first, stop),))

    def _slice_columns(self, projection: Projection, first: int, stop: int) -> Projection:
        bias = None if self._rank else projection.bias  # the sum over ranks must have it once
        return replace(projection, weight=projection.weight.slice_columns(first, stop - first), bias=bias)

    def _experts(self, op: program.Experts) -> Iterator[Op]:
        """A slice of each expert balances every token. Whole experts serve where blocks are too coarse for that."""
        size, count, down = self._size, len(op.projections) // 3, op.projections[2].weight
        place = (self._rank + self._mixtures) % size
        self._mixtures += 1
        step = grain(down, size) if down.column_order is None else None
        even = step and -(-down.columns // (step * size)) * step * size <= _TOLERATED_EXCESS * down.columns
        if step and (even or count < size):
            run = share(down.columns // step, place, size)
            first, stop = run.start * step, run.stop * step
            parts = (
                self._slice_columns(each, first, stop) if index % 3 == 2 else _slice_rows(each, first, stop)
                for index, each in enumerate(op.projections)
            )
            yield replace(op, projections=tuple(parts))
        elif count >= size:
            own, routes = share(count, place, size), replace(op.inputs[1])
            yield program.OwnRoutes(op.inputs[1:], (routes,), own)
            yield replace(op, inputs=(op.inputs[0], routes), projections=op.projections[3 * own.start : 3 * own.stop])
        else:
            raise CannotShard(f"{count} experts of {down.columns} columns cannot be shared by {size} ranks")


def _slice_rows(projection: Projection, first: int, stop: int) -> Projection:
    """With views only, as there may be tens of thousands."""
    bias = None if projection.bias is None else projection.bias[first:stop]
    rows = None if projection.source_rows is None else projection.source_rows[first:stop]
    return replace(projection, weight=projection.weight.slice_rows(first, stop - first), bias=bias, source_rows=rows)


def _take_columns(adapter: Projection, columns: Columns) -> Projection:
    return replace(adapter, weight=Weight.from_floats(adapter.name, adapter.weight.floats()[:, columns]))
