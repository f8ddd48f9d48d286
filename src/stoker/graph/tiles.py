"""How work is cut into tiles. It imports neither PyTorch nor Triton.

What changes from step to step may choose among a few tiles, and nothing else that is compiled in.
"""

from typing import NamedTuple

from stoker.graph.limits import SHORT_RUN
from stoker.graph.program import Reach

# One sequence of each of these lengths meets every choice below.
WARM_UP_ROWS = (1, 16, 256, 257)
_FEW_ROWS, SOME_ROWS = WARM_UP_ROWS[1:3]

# Two for each multiprocessor of an H100.
_PROGRAMS = 264
MOST_SPANS = LEAST_SPAN = 128
_UNPACKED_WEIGHTS = 1 << 24
_UNPACKED_SUMS = 1 << 23


class Tile(NamedTuple):
    """A program takes `rows` of activations to `outputs`, `columns` at a time, over one of `splits` runs of columns."""

    rows: int
    outputs: int
    columns: int
    warps: int
    splits: int = 1
    stages: int = 3


class Card(NamedTuple):
    """What tiles may count on: `tl.dot` on tensor cores, from sm_80; and Hopper's 227 KiB of shared memory."""

    tensor_cores: bool = False
    roomy: bool = False

    @classmethod
    def of(cls, capability: tuple[int, int]) -> "Card":
        return cls(capability >= (8, 0), capability[0] == 9)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def by_row(rows: int, tensor_cores: bool, routed: bool) -> bool:
    """Whether each row reads the weights for itself. Rows routed to experts have few weights in common."""
    if tensor_cores:
        return rows <= (8 if routed else 2)
    return rows <= (64 if routed else 8)


def row_tile(outputs: int, columns: int, integer: bool, routed: bool) -> Tile:
    """One panel a program. Its threads split the columns, and are doubled where panels are few and long."""
    warps = 8 if not routed and outputs <= 4096 and columns >= 2048 else 4
    return Tile(1, 16, min(32 * warps * (4 if integer else 2), max(power_of_two(columns), 32)), warps)


def dot_tile(rows: int, outputs: int, columns: int, gated: bool, routed: bool) -> Tile:
    if routed:
        return Tile(16, 64, 64, 4) if rows <= SOME_ROWS else Tile(64, 64, 64, 4)
    if rows > SOME_ROWS:
        return Tile(128, 64 if gated else 128, 64, 8)
    tile, most_splits = (Tile(16, 32, 128, 4), 8) if rows <= _FEW_ROWS else (Tile(64, 64, 64, 4), 4)
    splits = min(_PROGRAMS // ceil_div(outputs, tile.outputs), columns // 512, most_splits)
    return tile._replace(splits=1 if gated else max(splits, 1))


def group_count(uses: int, experts: int, size: int) -> int:
    """The most groups of up to `size` uses, each of one expert."""
    return uses // size + min(uses, experts)


def unpacked_group_size(uses: int, experts: int) -> int:
    return min(max(power_of_two(uses // experts), 16), 512)


def unpacked_run(groups: int, rows: int, outputs: int, columns: int) -> tuple[int, int]:
    """The groups, and the outputs of each, that are unpacked at once."""
    most = max(min(_UNPACKED_WEIGHTS // columns, _UNPACKED_SUMS // rows), 16)
    return (min(groups, most // outputs), outputs) if outputs <= most else (1, most // 16 * 16)


def query_tile(most_tokens: int, heads_each: int, head_size: int, card: Card) -> Tile:
    """Its rows are the queries of one KV head, and its outputs are the keys of a pass."""
    width = max(power_of_two(head_size), 16)
    keys = 64 if width <= 128 else 32 if width <= 256 else 16
    decoding = most_tokens <= 8
    if width > 512:  # latent attention's keys leave shared memory for one pass alone
        return Tile(16, keys, width, 8, stages=1)
    if not card.tensor_cores:
        return Tile(min(power_of_two(heads_each), 16) if decoding else 16, max(keys // 2, 16), width, 8)
    if decoding or width > 256:
        return Tile(16, keys, width, 4)
    return Tile(64 if width <= 128 else 32, keys, width, 4)  # 64 rows of 256 spill registers on sm_90


def suits_flash(head_size: int, reach: Reach, sinks: bool, card: Card) -> bool:
    return card.tensor_cores and head_size <= 256 and head_size % 8 == 0 and not reach.window and not sinks


def span_count(programs: int, most_keys: int) -> int:
    """The parts that each context is cut into, so that a few long sequences still fill the card.

    Short contexts get two, as with one a warm-up would not meet the kernel that folds them.
    """
    return min(max(2 * _PROGRAMS // programs, 1), max(ceil_div(most_keys, LEAST_SPAN), 2), MOST_SPANS)


DELTA_TOKEN_TILE = 16, 1


def delta_in_blocks(most_tokens: int, key_size: int, card: Card) -> bool:
    return card.tensor_cores and most_tokens > SHORT_RUN and 16 <= key_size <= 128


def delta_block_tile(card: Card) -> tuple[int, int, int]:
    """The columns of a state that a program carries, its warps, and the blocks that it has in flight."""
    return (16, 4, 3) if card.roomy else (32, 4, 1)
