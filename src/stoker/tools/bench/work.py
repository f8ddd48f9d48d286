"""The least that a step must read and multiply, from a program's shapes."""

from dataclasses import dataclass

from stoker.graph.program import Attention, DeltaRule, Embed, Experts, LowRank, Program, Weighted

_CACHED_VALUE_BYTES = {"f32": 4, "f16": 2, "q8": 1}


@dataclass
class Work:
    read_bytes: float = 0
    integer_macs: float = 0
    float_macs: float = 0


def step_work(program: Program, cache_type: str, *, tokens: int, sequences: int, depth: int) -> Work:
    """Each of `sequences` adds `tokens` to a context of `depth` that they share. Routing is taken to be uniform."""
    work, positions = Work(), range(depth, depth + tokens)
    for op in program.ops:
        rows = sequences if op.inputs and op.inputs[0].wanted else sequences * tokens
        if isinstance(op, Weighted) and not isinstance(op, Embed | LowRank):
            used = op.inputs[1].width // 2 / (len(op.projections) // 3) if isinstance(op, Experts) else 1.0
            for weight in (each.weight for each in op.projections):
                work.read_bytes += weight.nbytes * (1 - (1 - used) ** rows)
                macs = weight.rows * weight.columns * rows * used
                if weight.format.quantized and not weight.format.name.startswith("F8"):
                    work.integer_macs += macs
                else:
                    work.float_macs += macs
        elif isinstance(op, Attention):
            asking = positions[-1:] if op.inputs[0].wanted else positions
            keys = sum(position + 1 - op.reach.first_key(position) for position in asking)
            work.float_macs += 2 * op.inputs[0].width * keys * sequences
            held = positions.stop - op.reach.first_key(depth)
            work.read_bytes += 2 * op.inputs[1].width * held * _CACHED_VALUE_BYTES[cache_type]
        elif isinstance(op, DeltaRule):
            work.float_macs += 3 * op.state_floats * rows
            work.read_bytes += 4 * op.state_floats * sequences
    return work
