"""The order of work on a device: which values are fp32, and when each is freed. No torch here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.graph import program
from stoker.graph.fusion import Convolutions, fuse, is_whole_norm
from stoker.graph.program import Op, Program, Value

_STREAMS = program.Input | program.Embed | program.Add | program.AddPositions | program.LayerNorm
_ALWAYS_WIDE = _STREAMS | program.Experts | program.RopeAngles | program.Route
_NARROW = program.Weighted | program.RmsNorm | program.Gate | program.Rope | program.ScaleByPosition
_MIXERS = program.Attention | program.EncoderAttention | program.CausalConv | program.DeltaRule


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
    for op in fuse([op for op in ops if not isinstance(op, program.EndLayer | program.Input)], kept):
        if isinstance(op, program.Route | program.OwnRoutes):
            routes[op.outputs[0]] = tuple(replace(op.outputs[0], width=op.outputs[0].width // 2) for _ in range(2))
        sides = (tuple(part for v in side for part in routes.get(v, (v,))) for side in (op.inputs, op.outputs))
        tasks.append(KernelCall(op, next(sides), next(sides)))
    last_use = {value: index for index, task in enumerate(tasks) for value in task.inputs + task.outputs}
    for task in tasks:
        if isinstance(task.op, program.Linear | Convolutions):  # their outputs may be columns of one tensor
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
        joins_stream = dtype == "float16" and (isinstance(op, program.Add) or is_whole_norm(op))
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
