"""Which values share a buffer on the native back end, and the memory that a step then takes."""

from collections import defaultdict
from collections.abc import Sequence

from stoker.graph.program import Op, Program, Value

_FIXED_SCRATCH = 48 << 20  # logits, and attention's partial results


def assign_buffers(ops: Sequence[Op], kept: Sequence[Value]) -> dict[Value, Value]:
    """For each value, the first that used its buffer. A buffer is reused once its value has been read for good."""
    last_use = {value: op for op in ops for value in (*op.outputs, *op.inputs) if value not in kept}
    owners = {value: value for value in kept}
    free: defaultdict[int, list[Value]] = defaultdict(list)
    for op in ops:
        for value in op.outputs:
            if value not in owners:
                owners[value] = free[value.width].pop() if free[value.width] else value
        for value in dict.fromkeys((*op.inputs, *op.outputs)):
            if last_use.get(value) is op:
                free[value.width].append(owners[value])
    return owners


def activation_bytes(traced: Program, rows: int) -> int:
    """The buffers, and the scratch of the hungriest operation."""
    buffers = sum(4 * value.width for value in set(assign_buffers(traced.body, [traced.hidden]).values()))
    return rows * (buffers + max(op.cpu_scratch() for op in traced.body)) + _FIXED_SCRATCH
