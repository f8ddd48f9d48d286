"""One choice's tool calls, as the pieces in which a stream sends them."""

from collections.abc import Iterator
from typing import NamedTuple

from stoker.engine.request import Delta, ToolCall


class Piece(NamedTuple):
    """`text` is the next part of the arguments of `call`, which is the choice's call of that `number`."""

    call: ToolCall
    number: int
    text: str
    first: bool
    last: bool


class CallPieces:
    def __init__(self) -> None:
        self._count = self._sent = 0

    def of(self, delta: Delta) -> Iterator[Piece]:
        for call in delta.tool_calls:
            yield Piece(call, self._count, call.arguments[self._sent :], not self._sent, last=True)
            self._count, self._sent = self._count + 1, 0
        if partial := delta.partial_call:
            yield Piece(partial, self._count, partial.arguments, not self._sent, last=False)
            self._sent += len(partial.arguments)
