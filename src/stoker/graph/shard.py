"""The pass behind `--tensor-parallel-size`: one rank's part of a program.

Which columns a rank computes follows from the dataflow and from what each operation declares, so no family says.
A rank gets whole heads of attention and of recurrent layers, a run of each MLP's inner columns, and the matching part
of each adapter. The embedding, norms and routers are copied. That leaves two all-reduces a layer: after attention, and
after the MLP or the experts.
"""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from stoker.checkpoint.weight import Weight
from stoker.errors import ConfigError
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.products import GatedLinear, Linear, LowRank
from stoker.graph.ops.ranks import AllReduce, OwnRoutes, Spread
from stoker.graph.ops.rowwise import Gate
from stoker.graph.program import Columns, Elementwise, Heads, Op, Program, Projection, Value

_AnyOp = TypeVar("_AnyOp", bound=Op)
_ALIGNED = 32  # float matrices may be cut anywhere, but kernels are quickest on multiples of this
_FOLLOWER_HEAD_ROWS = 16
_TOLERATED_EXCESS = 1.25  # of the widest slice of an expert over an even one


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

    Operations with heads, and the activations of MLPs, choose their cuts. Those spread through the operations that
    treat each head or column by itself, and end at matrices. A block that has any other runs whole on every rank.
    """
    users: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in ops:
        for value in dict.fromkeys((*op.inputs, *op.outputs)):
            users[value].append(op)
    readers = {op.inputs[0]: op.projections[0].weight for op in ops if isinstance(op, Linear)}
    products = {value for op in ops if isinstance(op, Linear | GatedLinear) for value in op.outputs}
    own: dict[Value, Columns] = {}
    turns: Counter[type] = Counter()
    # Heads come first, as a gate on their output must follow their cut.
    for op in sorted(ops, key=lambda op: op.heads is None):
        activates = isinstance(op, GatedLinear | Gate) or (isinstance(op, Elementwise) and op.inputs[0] in products)
        if not (op.heads or (activates and op.outputs[0] in readers)) or op.outputs[0] in own:
            continue
        # Layers that share keys share their cut.
        sharing = [each for each in users[op.inputs[1]] if each.heads] if op.heads else []
        cuts = []
        for place in range(size):
            chosen = [cut for each in sharing if each.heads for cut in _head_cuts(each, each.heads, place, size)]
            cuts.append(_spread(chosen or [(op.outputs[0], _inner_cut(readers[op.outputs[0]], place, size))], users))
        if all(_takes(user, ChainMap(cut, own), sharing) for cut in cuts for value in cut for user in users[value]):
            own |= cuts[(rank + turns[type(op)]) % size]  # taking turns at the larger shares evens out the memory
            turns[type(op)] += 1
    return own


def _spread(pending: list[tuple[Value, Columns]], users: Mapping[Value, Sequence[Op]]) -> dict[Value, Columns]:
    cut: dict[Value, Columns] = {}
    while pending:
        value, columns = pending.pop()
        if value not in cut:
            cut[value] = columns
            pending += ((each, columns) for op in users[value] if value in op.split_alike for each in op.split_alike)
    return cut


def _takes(op: Op, own: Mapping[Value, Columns], with_heads: Sequence[Op]) -> bool:
    """Whether it can run on those columns."""
    if isinstance(op, Linear | GatedLinear | LowRank):
        ends = not isinstance(op, GatedLinear) and not any(value in own for value in op.outputs)
        return ends or op.inputs[0] not in own
    follows = op in with_heads or all(value in op.split_alike for value in (*op.inputs, *op.outputs) if value in own)
    return follows and op.on_rank(own) is not None


def _head_cuts(op: Op, declared: Heads, place: int, size: int) -> Iterator[tuple[Value, Columns]]:
    """Groups of heads share keys. A rank takes whole groups or, when they are too few, part of one."""
    heads, groups, shared = declared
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
    return replace(whole, body=tuple(sharder.ops), head=(Linear((whole.hidden,), (logits,), (head,)),), logits=logits)


class _Sharder:
    """A value is whole, cut by columns, or partial: a term of a sum over ranks, which is put off until it is needed."""

    def __init__(self, whole: Program, rank: int, size: int) -> None:
        self.ops: list[Op] = []
        self._rank, self._size = rank, size
        self._own = own_columns(whole.body, rank, size)
        self._renamed = {value: replace(value, width=len(columns)) for value, columns in self._own.items()}
        self._partial: set[Value] = set()
        self._mixtures: dict[Weight, int] = {}
        self._slices: dict[Weight, Projection] = {}  # so that what the model holds once, a rank holds once

    def add(self, op: Op) -> None:
        if isinstance(op, LowRank):
            stays_partial = op.inputs[0] in self._own
        else:
            stays_partial = op.keeps_partial([value in self._partial for value in op.inputs])
        if not stays_partial:
            for value in op.inputs:
                self._reduce(value)
        read, written = (self._own.get(values[0]) if values else None for values in (op.inputs, op.outputs))
        if isinstance(op, Experts):
            self.ops += self._experts(self._local(op))
            stays_partial = True
        elif isinstance(op, Linear) and read is not None and written is None:
            self.ops += self._by_columns(self._local(op), read)
            stays_partial = True
        elif isinstance(op, LowRank) and read is not None:
            pairs = tuple(pair and (_take_columns(pair[0], read), pair[1]) for pair in op.adapters)
            self.ops.append(self._local(replace(op, adapters=pairs)))
        elif any(value in self._own for value in (*op.inputs, *op.outputs)):
            self.ops.append(self._local(self._by_rows(op)))
        else:
            self.ops.append(self._local(op))
        if stays_partial:
            self._partial.update(op.outputs)

    def _local(self, op: _AnyOp) -> _AnyOp:
        """On this rank's values."""
        inputs, outputs = (tuple(self._renamed.get(v, v) for v in values) for values in (op.inputs, op.outputs))
        return replace(op, inputs=inputs, outputs=outputs)

    def _reduce(self, value: Value) -> None:
        if value in self._partial:
            self._partial.remove(value)
            self._renamed[value] = value.like()
            self.ops.append(AllReduce((value,), (self._renamed[value],)))

    def _by_rows(self, op: Op) -> Op:
        """An operation whose outputs are cut."""
        cuts = [self._own.get(value) for value in op.outputs]
        if isinstance(op, Linear | GatedLinear) and op.inputs[0] not in self._own:
            pairs = zip(op.projections, cuts * 2 if isinstance(op, GatedLinear) else cuts, strict=True)
            return replace(op, projections=tuple(each if cut is None else each.take(cut) for each, cut in pairs))
        if cuts and (columns := cuts[0]) is not None:
            if isinstance(op, LowRank):
                return replace(op, adapters=tuple(p and (p[0], p[1].take(columns)) for p in op.adapters))
            if part := op.on_rank(self._own):
                return part
        raise CannotShard(f"a {type(op).__name__} in this model needs values that are on other ranks")

    def _by_columns(self, op: Linear, own: Columns) -> Iterator[Op]:
        """Where a cut falls inside a quantisation block, both ranks keep the block, and pad their inputs with zeros."""
        for output, projection in zip(op.outputs, op.projections, strict=True):
            weight, x = projection.weight, op.inputs[0]
            order = np.arange(weight.columns) if weight.column_order is None else weight.column_order
            stored, block = np.argsort(order)[own], weight.format.block_size
            first, stop = int(stored.min()) // block * block, (int(stored.max()) // block + 1) * block
            if stop - first > len(own):
                x = replace(x, width=stop - first)
                yield Spread(op.inputs, (x,), np.searchsorted(np.sort(order[first:stop]), own))
            yield Linear((x,), (output,), (self._slice_columns(projection, first, stop),))

    def _slice_columns(self, projection: Projection, first: int, stop: int) -> Projection:
        bias = None if self._rank else projection.bias  # the sum over ranks must have it once
        return replace(projection, weight=projection.weight.slice_columns(first, stop - first), bias=bias)

    def _experts(self, op: Experts) -> Iterator[Op]:
        """A slice of each expert balances every token. Whole experts serve where blocks are too coarse for that."""
        size, count, down = self._size, op.count, op.projections[2].weight
        place = (self._rank + self._mixtures.setdefault(op.first_weight, len(self._mixtures))) % size
        step = grain(down, size) if down.column_order is None else None
        even = step and -(-down.columns // (step * size)) * step * size <= _TOLERATED_EXCESS * down.columns
        if step and (even or count < size):
            run = share(down.columns // step, place, size)
            first, stop = run.start * step, run.stop * step
            for index, each in enumerate(op.projections):
                if each.weight not in self._slices:
                    self._slices[each.weight] = (self._slice_columns if index % 3 == 2 else _slice_rows)(
                        each, first, stop
                    )
            yield op.map(lambda each: self._slices[each.weight])
        elif count >= size:
            own, routes = share(count, place, size), replace(op.inputs[1])
            yield OwnRoutes(op.inputs[1:], (routes,), own)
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
