"""The memory that the kernels take while they run. It imports neither PyTorch nor Triton."""

from stoker.backends.torch.joining import is_dense
from stoker.graph.program import Attention, DeltaRule, Experts, GatedLinear, Linear, LowRank, Op
from stoker.planning import tiles
from stoker.planning.limits import DELTA_TOKENS, GATHERED_KEYS, LONG_RUN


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
