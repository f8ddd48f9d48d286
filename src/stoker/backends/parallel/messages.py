"""What ranks say to each other, beside their collectives. It may cross the network, so it is plain msgpack."""

from typing import Any, Literal

import msgspec
import numpy as np

from stoker.backends.runner import Batch, Chunk, Readout

_ARRAY_TYPES = np.dtype("<f4"), np.dtype("<i4"), np.dtype("<i8")


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Terms(msgspec.Struct, frozen=True):
    """The sizes that must be the same on every rank. Pages are counted, as their bytes differ from rank to rank."""

    pool_slots: tuple[int, ...]
    context: int
    step_tokens: int
    sequences: int


class Hello(Message):
    """`identity` must be the same on all ranks. `terms` are the most that this one's host can hold."""

    identity: dict[str, str]
    rank: int
    terms: Terms


class Welcome(Message):
    terms: Terms
    store_port: int
    address: str  # rank 0's, which the ranks on its host share


class Refusal(Message):
    reason: str


class Go(Message):
    """Every rank has loaded its weights."""


class Step(Message):
    """`moves` come first. Each is a pool, a slot, and the slot to copy it to or None to discard it."""

    moves: list[tuple[int, int, int | None]]
    chunks: list[list[Any]]
    rows: list[int]

    @classmethod
    def of(cls, moves: list[tuple[int, int, int | None]], batch: Batch) -> "Step":
        return cls(moves, [list(msgspec.structs.astuple(chunk)) for chunk in batch.chunks], batch.rows)

    def batch(self) -> Batch:
        """With rank 0's rows, which decide the shapes of the last layer, and the cheapest readout of each."""
        return Batch([Chunk(*values) for values in self.chunks], [Readout(row, 0) for row in self.rows])


class Shed(Message):
    """Give back whatever memory can be spared."""


class Stop(Message):
    pass


class Done(Message):
    """A follower's answer. After a `fatal` failure it exits; after any other it is ready for the next step."""

    failure: Literal["memory", "step", "fatal"] | None = None
    text: str | None = None


def _encode_other(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgspec.msgpack.Ext(_ARRAY_TYPES.index(value.dtype), encode((value.shape, value.tobytes())))
    return int(value) if isinstance(value, np.integer) else list(value)


def _decode_array(code: int, data: memoryview) -> Any:
    shape, raw = msgspec.msgpack.decode(data, type=tuple[list[int], bytearray])
    return np.frombuffer(raw, _ARRAY_TYPES[code]).reshape(shape)


Order = Welcome | Refusal | Go | Step | Shed | Stop
Reply = Hello | Done

encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
decode_order = msgspec.msgpack.Decoder[Order](Order, ext_hook=_decode_array).decode
decode_reply = msgspec.msgpack.Decoder[Reply](Reply).decode
