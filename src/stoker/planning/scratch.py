"""The most memory that a step takes on a device, beyond weights and cache. It does not import torch."""

from collections.abc import Callable, Sequence
from typing import Literal

from stoker._native import PAGE_TOKENS
from stoker.checkpoint.weight import Weight
from stoker.graph import program
from stoker.graph.fusion import Convolutions, GatedNorm, RopeNorm
from stoker.graph.joining import is_dense
from stoker.graph.program import Attention, DeltaRule, Experts, GatedLinear, Linear, LowRank, Op, Program, Value
from stoker.graph.schedule import KernelCall, schedule, wide_values
from stoker.planning import limits, tiles
from stoker.planning.limits import DELTA_TOKENS, GATHERED_KEYS, LONG_RUN

_BATCH_WORDS = 14  # that describe a row


def reference_scratch_bytes(op: Op, rows: int, sequences: int, itemsize: int) -> int:
    """Beyond its inputs and outputs."""
    values = rows * op.outputs[0].width if op.outputs else 0
    match op:
        case program.Embed():
            return 9 * min(16 * values, limits.UNPACKED_WEIGHTS)
        case program.Linear():
            return max(_product(each.weight, rows) for each in op.projections)
        case program.GatedLinear() if is_dense(op.projections[0].weight, itemsize):
            return (8 - itemsize) * values
        case program.GatedLinear():
            return _gated(op.projections[0].weight, rows, itemsize)
        case program.Experts():  # every row may go to one expert
            gate, _, down = (each.weight for each in op.projections[:3])
            inner = rows * gate.rows * itemsize
            return (itemsize + 8) * values + inner + max(_gated(gate, rows, itemsize), _product(down, rows))
        case program.Route():
            return 24 * rows * op.inputs[0].width
        case GatedNorm() | RopeNorm():
            return 12 * values
        case program.RmsNorm() | program.Gate():
            return (8 - itemsize) * values if itemsize < 4 else 4 * values
        case program.Rope():
            return 4 * values
        case program.Attention():
            return _attention(op, rows, sequences)
        case Convolutions():
            return 8 * rows * sum(each.width for each in op.outputs) + 12 * sequences * op.state_floats
        case program.DeltaRule():
            states = min(sequences * op.state_floats, max(op.state_floats, limits.DELTA_STATE_FLOATS))
            return 8 * states + 48 * limits.DELTA_TOKENS * op.outputs[0].width
    return 0


def _attention(op: program.Attention, rows: int, sequences: int) -> int:
    """A span is bounded by its scores or by its keys. It is largest for a run so long that both are at the bound."""
    width, kv_width = (each.width for each in op.inputs[:2])
    heads, longest = width // op.head_size, min(rows, limits.ATTENTION_QUERIES)

    def attending(members: int, tokens: int) -> int:
        keys = limits.ATTENTION_FLOATS // max(kv_width, tokens * heads)
        return 16 * members * tokens * width + keys * (tokens * (4 * heads + 3) + 6 * kv_width)

    return max(attending(sequences, 1), attending(1, min(longest, kv_width // heads)), attending(1, longest))


def _product(weight: Weight, rows: int) -> int:
    """A run of panels as codes and twice as floats, or once beside its sums."""
    return _run(weight) * max(9 * weight.columns, 4 * weight.columns + 4 * rows)


def _gated(weight: Weight, rows: int, itemsize: int) -> int:
    """A run's gates beside the second product, or both beside two fp32 steps of the activation."""
    values = _run(weight) * rows
    return max(itemsize * values + _product(weight, rows), (2 * itemsize + 8) * values)


def _run(weight: Weight) -> int:
    return min(weight.rows, max(16, limits.UNPACKED_WEIGHTS // weight.columns))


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
        if kernels == "reference":
            return reference_scratch_bytes(op, rows, min(rows, sequences), itemsize) + _own_scratch(op, rows, itemsize)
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


def scratch_bytes(op: Op, rows: int, itemsize: int, tensor_cores: bool = True) -> int:
    """The peak of an operation's temporaries, beyond its inputs and outputs.

    `tensor_cores` is whether the card is sm_80 or later. Activations of four bytes never use them.
    """
    tensor_cores &= itemsize == 2
    if isinstance(op, Attention):
        heads, kv_heads = (each.width // op.head_size for each in op.inputs[:2])
        flashes = tiles.suits_flash(op.head_size, op.reach, op.sinks is not None, tiles.Card(tensor_cores))
        flashing = flash_scratch(rows, op.outputs[0].width) if flashes and rows >= LONG_RUN else 0
        return attention_scratch(rows, heads, kv_heads, op.head_size) + flashing
    if isinstance(op, DeltaRule):
        in_blocks = tiles.delta_in_blocks(rows, op.key_size, tiles.Card(tensor_cores))
        return in_blocks * rows * len(op.decay_rates) * (2 * DELTA_TOKENS * itemsize + 4)
    if isinstance(op, Experts):
        gate, count = op.projections[0].weight, op.inputs[1].width // 2
        return experts_scratch(rows, count, len(op.projections) // 3, gate.columns, gate.rows, itemsize, tensor_cores)
    if isinstance(op, Linear | GatedLinear):
        weights = [each.weight for each in op.projections if not is_dense(each.weight, itemsize)]
    else:
        weights = [each.weight for pair in op.adapters if pair for each in pair] if isinstance(op, LowRank) else []
    gated = isinstance(op, GatedLinear)
    return max((linear_scratch(rows, w.rows, w.columns, itemsize, tensor_cores, gated) for w in weights), default=0)


def linear_scratch(rows: int, outputs: int, columns: int, itemsize: int, tensor_cores: bool, gated: bool) -> int:
    if tiles.by_row(rows, tensor_cores, routed=False):
        return 0
    if tensor_cores:
        splits = tiles.dot_tile(rows, outputs, columns, gated, routed=False).splits
        return 4 * rows * splits * outputs if splits > 1 else 0
    _, run = tiles.unpacked_run(1, rows, outputs, columns)
    return run * (columns * itemsize + 4 * rows * (1 + gated))


def experts_scratch(
    rows: int, count: int, experts: int, hidden: int, inner: int, itemsize: int, tensor_cores: bool
) -> int:
    uses = rows * count
    activated, parts = uses * inner * itemsize, 4 * uses * hidden
    if tiles.by_row(rows, tensor_cores, routed=True):
        return activated + parts
    order = 12 * uses
    if tensor_cores:
        return order + activated + parts
    size = tiles.unpacked_group_size(uses, experts)

    def unpacking(outputs: int, columns: int, matrices: int) -> int:
        groups, run = tiles.unpacked_run(tiles.group_count(uses, experts, size), size, outputs, columns)
        return groups * ((run + size) * columns * itemsize + 4 * size * run * matrices)

    return order + activated + max(unpacking(inner, hidden, 2), parts + unpacking(hidden, inner, 1))


def attention_scratch(rows: int, heads: int, kv_heads: int, head_size: int) -> int:
    """The most for any contexts."""
    tile = tiles.query_tile(rows, heads // kv_heads, head_size, tiles.Card(True, True))
    programs = tiles.ceil_div(rows * heads // kv_heads, tile.rows) * kv_heads
    spans = tiles.span_count(programs, tiles.MOST_SPANS * tiles.LEAST_SPAN)
    return 4 * rows * heads * spans * (head_size + 1) if spans > 1 else 0


def flash_scratch(rows: int, width: int) -> int:
    """A span's keys, values and result, beside the fp32 sum so far."""
    return 4 * GATHERED_KEYS + 6 * rows * width
