"""From a header's claims about its tensors to checked weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stoker.checkpoint.files import File
from stoker.checkpoint.formats import GGUF_FORMATS, Format
from stoker.checkpoint.weight import Bytes, Weight


@dataclass(frozen=True)
class TensorEntry:
    """`offset` counts from the start of the file. `size` is given where the container states one."""

    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int | None = None


def checked_weights(
    file: File, entries: Iterable[TensorEntry], formats: Mapping[str, Format] = GGUF_FORMATS
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.name in weights:
            raise file.error(f"tensor {entry.name} appears twice")
        if entry.offset < end:
            raise file.error(f"tensor {entry.name} overlaps tensor {next(reversed(weights))}")
        weight = weights[entry.name] = _weight(file, entry, _format(file, entry, formats))
        size = weight.nbytes
        end = entry.offset + size
        file.require(end, f"tensor {entry.name}")
        if entry.size not in (None, size):
            raise file.error(f"tensor {entry.name} has {entry.size} bytes, but its shape needs {size}")
    return weights


def add_shard(weights: dict[str, Weight], shard: dict[str, Weight], file: File) -> None:
    if repeated := weights.keys() & shard.keys():
        raise file.error(f"tensor {min(repeated)} is also in an earlier file")
    weights.update(shard)


def _format(file: File, entry: TensorEntry, formats: Mapping[str, Format]) -> Format:
    if entry.type not in formats:
        raise file.error(f"tensor {entry.name} has unsupported type {entry.type}; supported: {', '.join(formats)}")
    return formats[entry.type]


def _weight(file: File, entry: TensorEntry, format: Format) -> Weight:
    shape = entry.shape or (1,)
    if not all(0 < length < 2**31 for length in shape):
        raise file.error(f"tensor {entry.name} has an impossible shape, {list(shape)}")
    if shape[-1] % format.block_size:
        raise file.error(
            f"tensor {entry.name} has {shape[-1]} columns, not a multiple of {format.name}'s {format.block_size}"
        )
    rows, row_bytes = math.prod(shape[:-1]), format.row_bytes(shape[-1])

    def read(start: int, stop: int) -> Bytes:
        if not 0 <= start <= stop <= rows:
            raise IndexError(f"rows {start} to {stop} of {entry.name}, which has {rows}")
        return file.read(entry.offset + start * row_bytes, (stop - start) * row_bytes).reshape(-1, row_bytes)

    return Weight(entry.name, format, shape, read)
