"""The temporaries of each kernel in `twins/`, at their peak. It is apart from them so as not to import torch."""

from stoker.backends.torch.joining import is_dense
from stoker.checkpoint.weight import Weight
from stoker.graph import program
from stoker.graph.fusion import Convolutions, GatedNorm, RopeNorm
from stoker.graph.program import Op
from stoker.planning import limits


def twins_scratch_bytes(op: Op, rows: int, sequences: int, itemsize: int) -> int:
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
