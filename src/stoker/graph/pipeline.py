"""A model cut between layers. Each part is a program with a runner and a cache of its own, on any back end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.checkpoint.weight import Weight
from stoker.graph.ops.positions import RopeAngles
from stoker.graph.ops.products import Embed
from stoker.graph.ops.rowwise import Arrange, SelectWanted
from stoker.graph.program import EndLayer, Op, Program, Projection, Value


def split(program: Program, layers: Sequence[range], embed_alone: bool = False) -> list[Program]:
    """A program for each run of layers, after one for the embedding if `embed_alone`.

    All but the last give, as their logits, the residual stream and whatever else later layers read. All but the first
    take that as their chunks' embeddings. Keys that cross are cached again.
    """
    each_layer = program.layers()
    if [index for run in layers for index in run] != list(range(len(each_layer))) or not all(layers):
        raise ValueError(f"the stages must cover the model's {len(each_layer)} layers in order")
    angles = [op for op in program.body if isinstance(op, RopeAngles)]
    parts = [[op for index in run for op in each_layer[index] if not isinstance(op, RopeAngles)] for run in layers]
    if embed_alone:  # with all else that reads the tokens, which later stages are not given
        readers = [op for op in parts[0] if not op.inputs]
        parts[:1] = readers, [op for op in parts[0] if op.inputs]
    programs: list[Program] = []
    crossing: list[Value] = []
    for index, ops in enumerate(parts):
        read = {value for op in ops for value in op.inputs}
        body = [*entrance(crossing), *ops]
        body[1:1] = (op for op in angles if op.outputs[0] in read)
        if ops is parts[-1]:
            return [*programs, replace(program, body=tuple(body))]
        needed = {value for later in parts[index + 1 :] for op in later for value in op.inputs}
        made = (value for op in ops for value in op.outputs if value in needed)
        stream = ops[-1].inputs if isinstance(ops[-1], EndLayer) else ()
        crossing = list(dict.fromkeys((*stream, *made, *(value for value in crossing if value in needed))))
        body += (leaving := _exit(crossing))
        result = leaving[-1].outputs[0] if leaving else crossing[0]
        programs.append(replace(program, body=tuple(body), head=(), hidden=result, logits=result))
    return programs


def _exit(values: Sequence[Value]) -> list[Op]:
    """Joins them. A stage that is not the last is asked for every row, so the wanted rows are all of them."""
    if len(values) == 1:
        return []
    mixed = any(value.wanted for value in values)
    selections = {value: SelectWanted.of(value) for value in values if mixed and not value.wanted}
    alike = (selections[value].outputs[0] if value in selections else value for value in values)
    return [*selections.values(), Arrange.of(*alike)]


def entrance(values: Sequence[Value]) -> list[Op]:
    """Operations that give the values from a chunk's embeddings, where they lie side by side."""
    if not values:
        return []
    alone = len(values) == 1 and not values[0].wanted
    joined = values[0] if alone else Value(sum(value.width for value in values))
    nothing = Weight.from_floats("entrance", np.zeros((1, joined.width), np.float32))
    ops: list[Op] = [Embed((), (joined,), (Projection(nothing.name, nothing, sensitive=True),), 1.0)]
    first = 0
    for value in () if alone else values:
        every_row = Value(value.width) if value.wanted else value
        ops.append(Arrange((joined,), (every_row,), np.arange(first, first + value.width)))
        if value.wanted:
            ops.append(SelectWanted((every_row,), (value,)))
        first += value.width
    return ops
