"""Sets of tokens, as `Readout.allowed` takes them: 32 tokens to a word, lowest first."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]


def only(tokens: Iterable[int], vocab_size: int) -> Mask:
    return including(np.zeros(-(-vocab_size // 32), np.int32), tokens)


def including(mask: Mask, tokens: Iterable[int]) -> Mask:
    words = mask.view(np.uint32).copy()
    for token in tokens:
        words[token >> 5] |= 1 << (token & 31)
    return words.view(np.int32)


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)
