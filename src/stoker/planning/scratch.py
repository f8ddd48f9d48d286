"""The most memory that a step takes on a device, beyond weights and cache. It does not import torch."""

from collections.abc import Callable, Sequence
from typing import Literal

from stoker._native import PAGE_TOKENS
from stoker.backends.torch.joining import is_dense
from stoker.graph import program
from stoker.graph.program import Op, Program, Value
from stoker.graph.schedule import Task, schedule, wide_values
from stoker.planning import limits
from stoker.planning.reference_scratch import twins_scratch_bytes

_BATCH_WORDS = 14  # that describe a row


def activation_bytes(
    traced: Program,
    tokens: int,
    sequences: int,
    dtype: str,
    kernels: Literal["triton", "twins"] = "triton",
    tensor_cores: bool = True,
    graphs_prompts: bool = True,
) -> int:
    """For steps of up to `tokens` rows and `sequences` sequences. `tensor_cores` is true from sm_80.

    It leaves out the CUDA context, the workspaces of cuBLAS and of sorts, and what the allocator wastes.
    """
    itemsize, wide, sequences = 4 if dtype == "float32" else 2, wide_values(traced, dtype), min(sequences, tokens)

    def size(value: Value) -> int:
        return value.width * (4 if value in wide else itemsize)

    def scratch(op: Op, rows: int) -> int:
        if kernels == "twins":
            return twins_scratch_bytes(op, rows, min(rows, sequences), itemsize) + _own_scratch(op, rows, itemsize)
        from stoker.planning.triton_scratch import scratch_bytes

        return scratch_bytes(op, rows, itemsize, tensor_cores) + _own_scratch(op, rows, itemsize)

    body = schedule(traced.body, traced.hidden)
    peak = _peak(body, tokens, size, scratch)
    if traced.head:
        rows, vocabulary = limits.head_rows(traced.logits.width, sequences), traced.logits.width
        head = _peak(schedule(traced.head, traced.logits), rows, size, scratch)
        peak = max(peak, (tokens + rows) * size(traced.hidden) + max(head, _sampler(rows, vocabulary, kernels)))
        peak += 4 * vocabulary * limits.counted_replies(vocabulary, sequences)
    groups = len({op.reach for op in traced.body if isinstance(op, program.Attention)})
    tables = 4 * groups * sequences * -(-traced.context // PAGE_TOKENS)
    peak += tables + 4 * _BATCH_WORDS * tokens
    if kernels == "triton":  # graphs have a pool of their own, and the buffers that lead into them
        shapes = limits.graph_shapes(sequences, tokens, 0, graphs_prompts)
        pool = max(_peak(body, rows, size, scratch) for rows in {shape.rows for shape in shapes})
        peak += pool + tables + (4 + itemsize if graphs_prompts else 16) * shapes[-1].rows * traced.hidden.width
    return peak


def _peak(tasks: Sequence[Task], rows: int, size: Callable[[Value], int], scratch: Callable[[Op, int], int]) -> int:
    """Any row may be wanted, as when a prompt is scored."""
    live: dict[Value, int] = {}
    peak = 0
    for task in tasks:
        live.update((value, rows * size(value)) for value in task.outputs)
        peak = max(peak, sum(live.values()) + scratch(task.op, rows))
        for value in task.frees:
            live.pop(value, None)
    return peak


def _sampler(rows: int, vocabulary: int, kernels: str) -> int:
    """Logits, adjusted logits and weights; beside them a sort, or a mask, or the weights padded for the draw."""
    logits = rows * vocabulary
    if kernels == "triton":  # its candidates take the place of all but the first two
        return 16 * logits
    padded = 4 * logits if vocabulary % limits.DRAWN_TOKENS else 0
    return 12 * logits + max(16 * min(logits, limits.SORTED_LOGITS), logits, padded)


def _own_scratch(op: Op, rows: int, itemsize: int) -> int:
    """What `lowering.py` takes, whatever the kernels."""
    if isinstance(op, program.Linear | program.GatedLinear) and op.projections[0].weight.column_order is not None:
        return rows * op.inputs[0].width * itemsize
    if isinstance(op, program.GatedLinear) and is_dense(op.projections[0].weight, itemsize):
        return 2 * rows * op.outputs[0].width * itemsize
    if isinstance(op, program.EncoderAttention):  # padded up to twice: q, k and v, and the result in two orders
        return 10 * rows * op.outputs[0].width * itemsize
    if isinstance(op, program.LowRank):
        return rows * itemsize * (op.outputs[0].width + 2 * sum(pair[0].weight.rows for pair in op.adapters if pair))
    return 4 * rows * op.outputs[0].width if isinstance(op, program.ScaleByPosition) else 0
