"""A model's own drafter as a program, and the passes that fit it to the cache of that model, its target."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.weight import Weight
from stoker.graph.cache import CacheLayout, joined_layout
from stoker.graph.ops.attention import Recall
from stoker.graph.ops.products import Linear
from stoker.graph.ops.rowwise import Arrange, SelectWanted
from stoker.graph.program import EndLayer, Op, Paged, Program, Reach, Value
from stoker.system.memory import PAGE, round_up


@dataclass(frozen=True, kw_only=True)
class DrafterProgram(Program):
    """A row's embedding is a token's row of `table`, beside the target's hidden state at the token before it.

    Its logits are for the next token, and the start of its hidden state stands for the target's in the next guess.
    If it reads several `streams`, those are the target's residual streams before they are mixed.
    """

    table: Weight
    table_scale: float = 1.0
    streams: int = 1

    @property
    def state_width(self) -> int:
        return self.streams * self.table.columns

    @property
    def has_cache(self) -> bool:
        """Or it reads the target's keys and values."""
        return not any(isinstance(op, Recall) for op in self.body)

    def beside(self, target: CacheLayout, own: CacheLayout) -> CacheLayout:
        """The target's cache with its share, where `own` is the cache that it would have alone."""
        if not self.has_cache:
            return target
        return joined_layout([target, within(target, own), carry_layout(target, self.state_width)])

    def exposing(self, target: Program) -> Program:
        """The target, with all that the drafter reads in its hidden state."""
        return with_streams(target) if self.streams > 1 else target


@dataclass(frozen=True, kw_only=True)
class BlockProgram(DrafterProgram):
    """It takes a token and masks, `block` rows in all that see one another, and gives a guess for each mask.

    `reader` has a cache of the same shape, which it fills from the outputs of the target's layers `taps`.
    """

    reader: Program
    taps: tuple[int, ...]
    block: int
    mask: int

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.reader.body + self.head

    def rewrite(self, change: Callable[[Op], Sequence[Op]]) -> Program:
        return Program.rewrite(replace(self, reader=self.reader.rewrite(change)), change)

    def beside(self, target: CacheLayout, own: CacheLayout) -> CacheLayout:
        return joined_layout([target, within(target, own)])

    def exposing(self, target: Program) -> Program:
        streams = [op.inputs[0] for op in target.body if isinstance(op, EndLayer)]
        selections = {streams[tap]: SelectWanted.of(streams[tap]) for tap in self.taps if not streams[tap].wanted}
        tapped = (
            selections[each].outputs[0] if each in selections else each for each in map(streams.__getitem__, self.taps)
        )
        return with_more_state(target, tuple(selections.values()), *tapped)


def with_more_state(program: Program, ops: Sequence[Op], *values: Value) -> Program:
    """Its hidden state starts with `values`, which `ops` make. Its logits are as they were."""
    joined, first = Arrange.of(*values, program.hidden), sum(value.width for value in values)
    own = Arrange(joined.outputs, (program.hidden,), first + np.arange(program.hidden.width))
    return replace(program, body=(*program.body, *ops, joined), hidden=joined.outputs[0], head=(own, *program.head))


def with_streams(program: Program) -> Program:
    """Its hidden state starts with what its last layer gives."""
    return with_more_state(program, (), *next(op for op in reversed(program.body) if isinstance(op, EndLayer)).inputs)


def within(target: CacheLayout, own: CacheLayout) -> CacheLayout:
    """Each of a drafter's groups lies in the target's of the same reach, or else in the one that keeps everything."""
    return replace(own, reaches=tuple(reach if reach in target.reaches else Reach() for reach in own.reaches))


def carry_layout(target: CacheLayout, width: int) -> CacheLayout:
    """Room for the hidden state wherever the target can resume: in each state if it has any, or else at each token."""
    if target.state_bytes:
        return CacheLayout(target.page_tokens, (), (), round_up(4 * width, PAGE))
    return CacheLayout(target.page_tokens, (Reach(),), (round_up(4 * width * target.page_tokens, PAGE),))


def hiding_keys_before(program: Program, position: int) -> Program:
    """Until twice that position, which is where a chunked reach would start again."""
    return program.rewrite(lambda op: [replace(op, reach=Reach(position, True)) if isinstance(op, Paged) else op])


def only_keys_for_all(program: Program) -> Program:
    """What leads to keys and values runs for every row, and the rest only for the wanted ones."""
    body, for_all = [part for op in program.body for part in _parts(op)], set[Value]()
    for op in reversed(body):
        if isinstance(op, Paged):
            for_all.update(op.inputs[1:])
        elif not op.inputs or for_all.intersection(op.outputs):
            for_all.update(op.inputs, op.outputs)
    ops: list[Op] = []
    narrow: dict[Value, Value] = {}

    def wanted(value: Value) -> Value:
        if value not in narrow:
            ops.append(SelectWanted.of(value))
            narrow[value] = ops[-1].outputs[0]
        return narrow[value]

    for op in body:
        if for_all.intersection(op.outputs):
            ops.append(op)
        elif isinstance(op, SelectWanted):
            narrow[op.outputs[0]] = wanted(op.inputs[0])
        else:
            inputs = (wanted(op.inputs[0]), *(op.inputs[1:] if isinstance(op, Paged) else map(wanted, op.inputs[1:])))
            narrow |= {value: value if value.wanted else Value(value.width, wanted=True) for value in op.outputs}
            ops.append(replace(op, inputs=inputs, outputs=tuple(narrow[value] for value in op.outputs)))
    return replace(program, body=tuple(ops))


def _parts(op: Op) -> Iterator[Op]:
    if isinstance(op, Linear):
        yield from (Linear(op.inputs, (out,), (own,)) for out, own in zip(op.outputs, op.projections, strict=True))
    else:
        yield op
