"""The most memory that a step takes on a device, beyond weights and cache. It does not import torch."""

from collections.abc import Callable, Sequence
from typing import Literal

from stoker._native import PAGE_TOKENS
from stoker.graph import limits
from stoker.graph.cache import reaches_of
from stoker.graph.program import (
    DeviceStep,
    Op,
    Program,
    Value,
)
from stoker.graph.schedule import KernelCall, schedule, wide_values

_BATCH_WORDS = 14  # that describe a row


def activation_bytes(
    traced: Program,
    tokens: int,
    sequences: int,
    dtype: str,
    kernels: Literal["triton", "reference"] = "triton",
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
        # Activations of four bytes never use tensor cores.
        step = DeviceStep(rows, min(rows, sequences), itemsize, kernels == "triton", tensor_cores and itemsize == 2)
        return op.device_scratch(step)

    body = schedule(traced.body, traced.hidden)
    peak = _peak(body, tokens, size, scratch)
    if traced.head:
        rows, vocabulary = limits.head_rows(traced.logits.width, sequences), traced.logits.width
        head = _peak(schedule(traced.head, traced.logits), rows, size, scratch)
        peak = max(peak, (tokens + rows) * size(traced.hidden) + max(head, _sampler(rows, vocabulary, kernels)))
        peak += 4 * vocabulary * limits.counted_replies(vocabulary, sequences)
    tables = 4 * len(reaches_of(traced)) * sequences * -(-traced.context // PAGE_TOKENS)
    peak += tables + 4 * _BATCH_WORDS * tokens
    if kernels == "triton":  # graphs have a pool of their own, and the buffers that lead into them
        shapes = limits.graph_shapes(sequences, tokens, 0, graphs_prompts)
        pool = max(_peak(body, rows, size, scratch) for rows in {shape.rows for shape in shapes})
        peak += pool + tables + (4 + itemsize if graphs_prompts else 16) * shapes[-1].rows * traced.hidden.width
    return peak


def _peak(
    tasks: Sequence[KernelCall], rows: int, size: Callable[[Value], int], scratch: Callable[[Op, int], int]
) -> int:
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
