"""The bounds on scratch memory. Kernels keep to them, and `sizes.py` predicts from them, without torch."""

from typing import NamedTuple

UNPACKED_WEIGHTS = 1 << 22  # at a time
ATTENTION_FLOATS = 1 << 23  # of scores, or of gathered keys
ATTENTION_QUERIES = 512  # tokens of one sequence at a time
DELTA_TOKENS = 64  # in a chunk of the delta rule
DELTA_STATE_FLOATS = 1 << 23  # of decoding sequences' states at a time
LOGITS = 1 << 24
SORTED_LOGITS = 1 << 21
DRAWN_TOKENS = 256  # a draw picks a run of tokens and then one of them, which keeps fp32 sums short
GUESSING_ROWS = 32  # in a graph that checks guesses


class GraphShape(NamedTuple):
    rows: int
    run_tokens: int = 1  # the most of one sequence


def rows_within(limit: int, each: int) -> int:
    return max(1, limit // each)


def head_rows(vocabulary: int, sequences: int) -> int:
    """How many rows of logits there are at a time."""
    return min(max(16, sequences), rows_within(LOGITS, vocabulary))


def graph_rows(sequences: int) -> list[int]:
    """The batch sizes that have a graph: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, and `sequences`."""
    powers = [1 << bit for bit in range(sequences.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 16), sequences}
    return sorted(size for size in sizes if size <= sequences)


def graph_shapes(sequences: int, step_tokens: int, guesses: int) -> list[GraphShape]:
    """Smallest first. With speculation, a sequence's token may be followed by `guesses` more."""
    guessing = graph_rows(min(sequences * (1 + guesses), step_tokens, GUESSING_ROWS))[1:] if guesses else []
    plain = map(GraphShape, graph_rows(sequences))
    return sorted([*plain, *(GraphShape(rows, min(rows, 1 + guesses)) for rows in guessing)])
