"""How much of a GGUF model takes memory, before it is opened."""

import math
from functools import lru_cache
from pathlib import Path

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.schema import TABLE
from stoker.checkpoint.selection import gguf_parts
from stoker.errors import ModelError


@lru_cache
def resident_share(first_part: Path) -> float:
    """Of its weights, those outside a table that stays on disk. It is the same in all its quantisations."""
    try:
        headers = [read_header(File(first_part.with_name(part))) for part in gguf_parts(first_part.name)]
    except ModelError:  # whoever opens it is told why
        return 1.0
    counts = {tensor.name: math.prod(tensor.shape) for header in headers for tensor in header.tensors}
    return 1 - counts.get(TABLE, 0) / max(1, sum(counts.values()))
