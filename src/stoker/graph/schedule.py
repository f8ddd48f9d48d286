"""The order of work on a device: which values are fp32, and when each is freed. No torch here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.graph.fusion import Convolutions, fuse, is_whole_norm
from stoker.graph.ops.experts import Route
from stoker.graph.ops.products import Linear
from stoker.graph.ops.ranks import OwnRoutes
from stoker.graph.ops.rowwise import Add
from stoker.graph.program import EndLayer, Input, Op, Program, Value


@dataclass(frozen=True)
class KernelCall:
    """An operation, perhaps a fused one. Routes are two values: experts and shares."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    frees: tuple[Value, ...] = ()


def schedule(ops: Sequence[Op], kept: Value) -> list[KernelCall]:
    tasks: list[KernelCall] = []
    routes: dict[Value, tuple[Value, ...]] = {}
    for op in fuse([op for op in ops if not isinstance(op, EndLayer | Input)], kept):
        if isinstance(op, Route | OwnRoutes):
            routes[op.outputs[0]] = tuple(op.outputs[0].like(op.outputs[0].width // 2) for _ in range(2))
        sides = (tuple(part for v in side for part in routes.get(v, (v,))) for side in (op.inputs, op.outputs))
        tasks.append(KernelCall(op, next(sides), next(sides)))
    last_use = {value: index for index, task in enumerate(tasks) for value in task.inputs + task.outputs}
    for task in tasks:
        if isinstance(task.op, Linear | Convolutions):  # their outputs may be columns of one tensor
            last_use |= dict.fromkeys(task.outputs, max(last_use[value] for value in task.outputs))
    last_use.pop(kept, None)
    frees = defaultdict(list)
    for value, index in last_use.items():
        frees[index].append(value)
    return [replace(task, frees=tuple(frees[index])) for index, task in enumerate(tasks)]


def wide_values(traced: Program, dtype: str) -> set[Value]:
    """Those that are fp32: the residual stream, routers' logits, the model's, and what could overflow an fp16."""
    needed = {traced.logits}
    for op in reversed(traced.ops):
        # A block's output can outgrow fp16, as Gemma 3's does.
        joins_stream = dtype == "float16" and (isinstance(op, Add) or is_whole_norm(op))
        if isinstance(op, Route) or joins_stream:
            needed.update(op.inputs)
        elif op.precision == "input" and needed.intersection(op.outputs):
            needed.add(op.inputs[0])
    wide: set[Value] = set()
    for op in traced.ops:
        if op.precision == "fp32" or (op.precision == "input" and op.inputs[0] in wide):
            wide.update(op.outputs)
        elif isinstance(op, Linear):
            wide.update(needed.intersection(op.outputs))
    return wide
