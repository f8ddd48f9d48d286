"""The bounds on a device's scratch memory. Kernels keep to them, and operations predict from them, without torch."""

from typing import NamedTuple

UNPACKED_WEIGHTS = 1 << 22  # at a time
ATTENTION_FLOATS = 1 << 23  # of scores, or of gathered keys
ATTENTION_QUERIES = 512  # tokens of one sequence at a time
LONG_RUN = 512  # the fewest that FlashAttention takes
GATHERED_KEYS = 1 << 23  # numbers, for it
DELTA_TOKENS = 64  # in a block of the delta rule
SHORT_RUN = 16  # the most tokens that it takes one at a time instead
DELTA_STATE_FLOATS = 1 << 23  # of decoding sequences' states at a time
LOGITS = 1 << 26
SORTED_LOGITS = 1 << 21
DRAWN_TOKENS = 256  # a draw picks a run of tokens and then one of them, which keeps fp32 sums short
GUESSING_ROWS = 32  # in a graph that checks guesses
# Of graphs with prompts in them. A longer step keeps a card busy for longer than its launches take.
PROMPT_ROWS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)


class GraphShape(NamedTuple):
    rows: int
    run_tokens: int = 1  # the most of one sequence


def rows_within(limit: int, each: int) -> int:
    return max(1, limit // each)


def head_rows(vocabulary: int, sequences: int) -> int:
    """How many rows of logits there are at a time."""
    return min(max(16, sequences), rows_within(LOGITS, vocabulary))


def counted_replies(vocabulary: int, sequences: int) -> int:
    """How many replies' penalties a device keeps, within what 32 bits can index."""
    return max(head_rows(vocabulary, sequences), min(sequences, (2**31 - 1) // vocabulary))


def graph_rows(sequences: int) -> list[int]:
    """The batch sizes that have a graph: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, and `sequences`."""
    powers = [1 << bit for bit in range(sequences.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 16), sequences}
    return sorted(size for size in sizes if size <= sequences)


def graph_shapes(sequences: int, step_tokens: int, guesses: int, prompts: bool = False) -> list[GraphShape]:
    """Smallest first. With speculation, a sequence's token may be followed by `guesses` more."""
    guessing = graph_rows(min(sequences * (1 + guesses), step_tokens, GUESSING_ROWS))[1:] if guesses else []
    mixed = {min(rows, step_tokens) for rows in PROMPT_ROWS} if prompts else set()
    plain, checking = map(GraphShape, graph_rows(sequences)), (GraphShape(n, min(n, 1 + guesses)) for n in guessing)
    return sorted({*plain, *checking, *(GraphShape(rows, rows) for rows in mixed)})
