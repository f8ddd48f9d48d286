"""The temporaries of each kernel in `twins/`, at their peak. It is apart from them so as not to import torch."""

from stoker.backends import program
from stoker.backends.program import Op
from stoker.backends.torch import limits
from stoker.checkpoint.weight import Weight


def twins_scratch_bytes(op: Op, rows: int, sequences: int, itemsize: int) -> int:
    """Beyond its inputs and outputs."""
    values = rows * op.outputs[0].width if op.outputs else 0
    match op:
        case program.Embed():
            return 9 * min(16 * values, limits.UNPACKED_WEIGHTS)
        case program.Linear():
            return max(_product(each.weight, rows) for each in op.projections)
        case program.GatedLinear():
            return 2 * itemsize * values + max(8 * values - itemsize * values, _product(op.projections[0].weight, rows))
        case program.Experts():  # every row may go to one expert
            gate, _, down = (each.weight for each in op.projections[:3])
            inner = rows * gate.rows * (2 * itemsize + 8)
            return (itemsize + 8) * values + inner + max(_product(gate, rows), _product(down, rows))
        case program.Route():
            return 24 * rows * op.inputs[0].width
        case program.RmsNorm() | program.Gate():
            return (8 - itemsize) * values if itemsize < 4 else 4 * values
        case program.Rope():
            return 4 * values
        case program.Attention():
            queries = max(sequences, min(rows, limits.ATTENTION_QUERIES))
            return 20 * queries * op.outputs[0].width + 12 * limits.ATTENTION_FLOATS
        case program.CausalConv():
            return 8 * values + 12 * sequences * op.state_floats
        case program.DeltaRule():
            states = min(sequences * op.state_floats, max(op.state_floats, limits.DELTA_STATE_FLOATS))
            return 8 * states + 48 * limits.DELTA_TOKENS * op.outputs[0].width
    return 0


def _product(weight: Weight, rows: int) -> int:
    """A run of panels as codes and twice as floats, or once beside its sums."""
    outputs = min(weight.rows, max(16, limits.UNPACKED_WEIGHTS // weight.columns))
    return outputs * max(9 * weight.columns, 4 * weight.columns + 4 * rows)
