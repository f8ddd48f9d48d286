"""The order of work on a device: what is fused, which values are fp32, and when each is freed. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.backends import program
from stoker.backends.program import Op, Program, Value

_STREAMS = program.Input | program.Embed | program.Add | program.AddPositions | program.LayerNorm
_ALWAYS_WIDE = _STREAMS | program.Experts | program.RopeAngles | program.Route
_NARROW = program.Weighted | program.RmsNorm | program.Gate | program.Rope | program.ScaleByPosition
_MIXERS = program.Attention | program.EncoderAttention | program.CausalConv | program.DeltaRule


@dataclass(frozen=True)
class Task:
    """An operation, with the `norm` that follows it if they are fused. Routes are two values: experts and shares."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    norm: program.RmsNorm | None = None
    frees: tuple[Value, ...] = ()


def schedule(ops: Sequence[Op], kept: Value) -> list[Task]:
    tasks: list[Task] = []
    routes: dict[Value, tuple[Value, ...]] = {}
    for op in ops:
        if isinstance(op, program.Route | program.OwnRoutes):
            routes[op.outputs[0]] = tuple(replace(op.outputs[0], width=op.outputs[0].width // 2) for _ in range(2))
        if _is_whole_norm(op) and tasks and _is_bare_sum(tasks[-1]) and tasks[-1].outputs == op.inputs:
            assert isinstance(op, program.RmsNorm)
            tasks[-1] = replace(tasks[-1], outputs=op.inputs + op.outputs, norm=op)
        elif not isinstance(op, program.EndLayer | program.Input):
            sides = (tuple(part for v in side for part in routes.get(v, (v,))) for side in (op.inputs, op.outputs))
            tasks.append(Task(op, next(sides), next(sides)))
    last_use = {value: index for index, task in enumerate(tasks) for value in task.inputs + task.outputs}
    last_use.pop(kept, None)
    return [
        replace(task, frees=tuple(v for v in dict.fromkeys(task.inputs + task.outputs) if last_use.get(v) == index))
        for index, task in enumerate(tasks)
    ]


def wide_values(traced: Program, dtype: str) -> set[Value]:
    """Those that are fp32: the residual stream, routers' logits, the model's, and what could overflow an fp16."""
    needed = {traced.logits}
    for op in reversed(traced.ops):
        joins_stream = dtype == "float16" and (isinstance(op, program.Add) or _is_whole_norm(op))
        if isinstance(op, program.Route) or joins_stream:
            needed.update(op.inputs)
        elif _keeps_type(op) and needed.intersection(op.outputs):
            needed.add(op.inputs[0])
    wide: set[Value] = set()
    for op in traced.ops:
        if isinstance(op, _ALWAYS_WIDE) or (_keeps_type(op) and op.inputs[0] in wide):
            wide.update(op.outputs)
        elif isinstance(op, program.Linear):
            wide.update(needed.intersection(op.outputs))
    return wide


def _keeps_type(op: Op) -> bool:
    """Selections, and the operations that others add, such as sums over ranks."""
    return not isinstance(op, _ALWAYS_WIDE | _NARROW | _MIXERS | program.LowRank)


def _is_whole_norm(op: Op) -> bool:
    return isinstance(op, program.RmsNorm) and len(op.weight) == op.inputs[0].width


def _is_bare_sum(task: Task) -> bool:
    return isinstance(task.op, program.Add) and task.norm is None
