"""Rounding to the GGUF formats that have no native quantiser.

A group of weights shares a scale. Groups are the columns of a `[size, groups]` array, so each step is elementwise and
gives the same bits on any processor.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import Format
from stoker.checkpoint.weight import Bytes, Floats

_LARGEST_HALF = 65504
_TINY = np.float32(1e-30)


class _Levels:
    """The integers that a symmetric format's codes stand for. The first is the furthest from zero."""

    def __init__(self, levels: Iterable[int]) -> None:
        self.values = np.array(list(levels), np.float32)
        # Midpoints are multiples of a half, so one entry serves all that lies between two such multiples.
        quarters = np.arange(2 * self.values[0], 2 * self.values[-1] + 1) / 2 + 0.25
        self._codes = np.abs(quarters[:, None] - self.values).argmin(1).astype(np.uint8)
        self._nearest = self.values[self._codes]

    def _entries(self, x: Floats, scale: Floats) -> NDArray[np.intp]:
        halves = x * _ratio(np.float32(2), scale) - 2 * self.values[0]
        return np.asarray(halves.clip(0, len(self._codes) - 1, out=halves), np.intp)

    def codes(self, x: Floats, scale: Floats) -> Bytes:
        codes: Bytes = self._codes.take(self._entries(x, scale))
        return codes

    def fit(self, x: Floats, importance: Floats) -> Floats:
        """Each group's scale: the best least-squares fit, of trials that put its peak near either end."""
        peak, weighted = _peak(x), importance * x

        def trial(end: np.float32) -> tuple[Floats, Floats]:
            levels = self._nearest.take(self._entries(x, peak / end))
            product = (weighted * levels).sum(0)
            scale = _ratio(product, (importance * levels * levels).sum(0))
            return -scale * product, scale

        stretches = np.array([1, 0.85, 0.9, 0.95, 1.05, 1.1, 1.2], np.float32)
        return _best(trial(end * stretch) for end in self.values[[0, -1]] for stretch in stretches)[0]


_IQ4 = _Levels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_THREE_BITS = _Levels(range(-4, 4))


def _ratio(a: Floats | np.float32, b: Floats) -> Floats:
    """Zero where `b` is."""
    return np.divide(a, b, out=np.zeros(np.broadcast(a, b).shape, np.float32), where=np.abs(b) > _TINY)


def _peak(x: Floats) -> Floats:
    low, high = x.min(0), x.max(0)
    return np.asarray(np.where(-low > high, low, high), np.float32)


def _best(trials: Iterator[tuple[Floats, ...]]) -> list[Floats]:
    """For each group, the rest of the trial whose first array, its error, is least."""
    best = next(trials)
    for trial in trials:
        better = trial[0] < best[0]
        best = tuple(np.where(better, new, old) for new, old in zip(trial, best, strict=True))
    return list(best[1:])


def _steps(x: Floats, scale: Floats, low: Floats, top: int) -> Floats:
    steps: Floats = np.rint((x - low) * _ratio(np.float32(1), scale)).clip(0, top)
    return steps


def _fit_range(x: Floats, importance: Floats, top: int, highest_low: float = np.inf) -> list[Floats]:
    """Each group's scale and lowest value, for codes from 0 to `top`."""
    start, total = np.minimum(x.min(0), highest_low), importance.sum(0)
    span, mean = x.max(0) - start, _ratio((importance * x).sum(0), total)

    def trial(extra: float) -> tuple[Floats, Floats, Floats]:
        step = span / (top + extra)
        codes = _steps(x, step, start + step * (extra / 2), top)
        middle = _ratio((importance * codes).sum(0), total)
        spread = importance * (codes - middle)
        slope = _ratio((spread * (x - mean)).sum(0), (spread * (codes - middle)).sum(0))
        low = np.minimum(mean - slope * middle, highest_low)
        scale = _ratio((importance * codes * (x - low)).sum(0), (importance * codes * codes).sum(0))
        return (importance * np.square(scale * codes + low - x)).sum(0), scale, low

    return _best(map(trial, (0, -0.5, -0.25, 0.25, 0.5, 0.75, 1, 1.5)))


def _two_level(scales: Floats, groups: int, least: int, most: int) -> tuple[Bytes, NDArray[np.int8], Floats]:
    """Each block's 16-bit scale, its groups' integer multiples of that, and the groups' scales as they then are."""
    by_block = scales.reshape(-1, groups)
    stored, unit = _half(_ratio(_peak(by_block.T), np.array(least or most, np.float32)))
    multiples = np.rint(_ratio(by_block, unit[:, None])).clip(least, most)
    return stored, multiples.astype(np.int8), (multiples * unit[:, None]).ravel()


def _half(values: Floats) -> tuple[Bytes, Floats]:
    """As stored, and as read back."""
    halves = values.clip(-_LARGEST_HALF, _LARGEST_HALF).astype("<f2")
    return halves[:, None].view(np.uint8), halves.astype(np.float32)


def _pack(codes: NDArray[Any], bits: int, width: int, size: int) -> Bytes:
    """The low bits of each block's `size` codes. Runs of `width` codes share `width` bytes, the first run lowest."""
    runs = codes.astype(np.uint8).reshape(-1, 8 // bits, width) & ((1 << bits) - 1)
    shifted = runs << np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    packed: Bytes = np.bitwise_or.reduce(shifted, axis=1)
    return packed.reshape(-1, size * bits // 8)


def _q_1(bits: int, x: Floats, importance: Floats) -> list[Bytes]:
    top = (1 << bits) - 1
    (stored_scale, scale), (stored_low, low) = map(_half, _fit_range(x, importance, top))
    codes = _steps(x, scale, low, top).T.astype(np.uint8)
    fifth = [_pack(codes >> 4, 1, 1, 32)] if bits == 5 else []
    return [stored_scale, stored_low, *fifth, _pack(codes, 4, 16, 32)]


def _q2_k(x: Floats, importance: Floats) -> list[Bytes]:
    scales, lows = _fit_range(x, importance, 3, highest_low=0)
    unit, multiples, scales = _two_level(np.maximum(scales, 0), 16, 0, 15)
    depth_unit, depth_multiples, depths = _two_level(-lows, 16, 0, 15)
    pairs = _pack(np.hstack([multiples, depth_multiples]), 4, 16, 32)
    return [pairs, _pack(_steps(x, scales, -depths, 3).T, 2, 32, 256), unit, depth_unit]


def _q3_k(x: Floats, importance: Floats) -> list[Bytes]:
    unit, multiples, scales = _two_level(_THREE_BITS.fit(x, importance), 16, -32, 31)
    codes, biased = _THREE_BITS.codes(x, scales).T, multiples + 32
    scale_bits = _pack(biased, 4, 8, 16), _pack(biased >> 4, 2, 4, 16)
    return [_pack(codes >> 2, 1, 32, 256), _pack(codes, 2, 32, 256), *scale_bits, unit]


def _iq4_nl(x: Floats, importance: Floats) -> list[Bytes]:
    stored, scale = _half(_IQ4.fit(x, importance))
    return [stored, _pack(_IQ4.codes(x, scale).T, 4, 16, 32)]


def _iq4_xs(x: Floats, importance: Floats) -> list[Bytes]:
    unit, multiples, scales = _two_level(_IQ4.fit(x, importance), 8, -32, 31)
    biased = multiples + 32
    return [unit, _pack(biased >> 4, 2, 1, 8), _pack(biased, 4, 1, 8), _pack(_IQ4.codes(x, scales).T, 4, 16, 256)]


# The size of a group, and what gives the fields of each block in order.
_SEARCHES: dict[str, tuple[int, Callable[[Floats, Floats], list[Bytes]]]] = {
    "Q4_1": (32, partial(_q_1, 4)),
    "Q5_1": (32, partial(_q_1, 5)),
    "Q2_K": (16, _q2_k),
    "Q3_K": (16, _q3_k),
    "IQ4_NL": (32, _iq4_nl),
    "IQ4_XS": (32, _iq4_xs),
}
_PLAIN = ("F32", "F16", "BF16", "MXFP4")
ROUNDED_FORMATS = (*_SEARCHES, *_PLAIN)


def round_rows(format: Format, values: Floats, importance: Floats | None) -> Bytes:
    """`importance` weighs each column's squared error. Raises ValueError for a weight that cannot be stored."""
    if not np.abs(values).max() <= _LARGEST_HALF:
        raise ValueError("a weight is not finite, or is too large for a 16-bit scale")
    if format.name in _PLAIN:
        import gguf  # kept off the start-up path

        plain = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[format.name])
        return np.ascontiguousarray(plain).view(np.uint8)
    size, search = _SEARCHES[format.name]
    weights = np.broadcast_to(np.float32(1) if importance is None else importance, values.shape)
    x, weights = (np.ascontiguousarray(each.reshape(-1, size).T) for each in (values, weights))
    if importance is None and format.name.startswith("IQ4"):
        # Favouring the larger weights took SmolLM2-135M's KL divergence from 0.16 to 0.13.
        weights = np.sqrt(x * x + (x * x).mean(0))
    return np.hstack(search(x, weights)).reshape(len(values), -1)
