"""A model cut between layers. Each part is a program with a runner and a cache of its own, on any back end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.checkpoint.weight import Weight
from stoker.errors import ConfigError
from stoker.graph.ops.positions import RopeAngles
from stoker.graph.ops.products import Embed
from stoker.graph.program import Op, Program, Projection, Value


def split(program: Program, layers: Sequence[range], embed_alone: bool = False) -> list[Program]:
    """A program for each run of layers, after one for the embedding if `embed_alone`.

    All but the last give the residual stream as their logits. All but the first take it as their chunks' embeddings.
    """
    each_layer = program.layers()
    if [index for run in layers for index in run] != list(range(len(each_layer))) or not all(layers):
        raise ValueError(f"the stages must cover the model's {len(each_layer)} layers in order")
    angles = [op for op in program.body if isinstance(op, RopeAngles)]
    parts = [[op for index in run for op in each_layer[index] if not isinstance(op, RopeAngles)] for run in layers]
    if embed_alone:
        parts[:1] = parts[0][:1], parts[0][1:]
    programs: list[Program] = []
    for ops in parts:
        if programs:
            ops.insert(0, _entrance(programs[-1].hidden))
        read = {value for op in ops for value in op.inputs}
        body = (ops[0], *(op for op in angles if op.outputs[0] in read), *ops[1:])
        if not read <= {value for op in body for value in op.outputs}:
            raise ConfigError("this model's layers share more than the residual stream, so they must be on one device")
        stream = (ops[-1].outputs or ops[-1].inputs)[0]
        last = ops is parts[-1]
        programs.append(
            replace(program, body=body) if last else replace(program, body=body, head=(), hidden=stream, logits=stream)
        )
    return programs


def _entrance(stream: Value) -> Op:
    nothing = Weight.from_floats("entrance", np.zeros((1, stream.width), np.float32))
    return Embed((), (stream,), (Projection(nothing.name, nothing),), 1.0)
