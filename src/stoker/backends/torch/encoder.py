"""The operations of encoders. PyTorch's own fused kernels serve on every device, so there are none in Triton."""

from collections import Counter

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels import DeviceBatch

_BAND_QUERIES = 256


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """As fp32, since in most encoders it is the residual stream."""
    return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon)


def add_positions(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    return table.index_select(0, positions.clamp(0, len(table) - 1)).add_(x)


def attention(batch: DeviceBatch, q: Tensor, k: Tensor, v: Tensor, head_size: int, scale: float, radius: int) -> Tensor:
    """Runs within a factor of two in length are padded and go together. It reads `host_runs`, so no graph holds it."""
    lengths = sorted(run.tokens for run in batch.host_runs)
    runs = batch.runs[: len(lengths)]
    runs = runs.index_select(0, runs[:, 1].argsort()).long()
    out, first = q.new_zeros((len(q) + 1, q.shape[1])), 0  # padding lands in the last row
    for count in Counter((length - 1).bit_length() for length in lengths).values():
        starts, tokens = runs[first : first + count, :1], runs[first : first + count, 1:2]
        shortest, longest = lengths[first], lengths[first + count - 1]
        places = torch.arange(longest, device=q.device)
        live = places < tokens
        rows = starts + places * live
        heads = [
            x.index_select(0, rows.flatten()).view(count, longest, -1, head_size).transpose(1, 2) for x in (q, k, v)
        ]
        if 0 < radius < longest - 1:
            mixed = _banded(heads[0], heads[1], heads[2], live, scale, radius)
        else:
            mask = None if shortest == longest else live[:, None, None]
            mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, scale=scale)
        out.index_copy_(
            0, rows.masked_fill(places >= tokens, len(q)).flatten(), mixed.transpose(1, 2).flatten(2).flatten(0, 1)
        )
        first += count
    return out[:-1]


def _banded(q: Tensor, k: Tensor, v: Tensor, live: Tensor, scale: float, radius: int) -> Tensor:
    """A block of queries at a time, with only the keys near it, so that neither masks nor work grow as the square."""
    places, out = torch.arange(q.shape[2], device=q.device), torch.empty_like(q)
    for start in range(0, len(places), _BAND_QUERIES):
        own, near = slice(start, start + _BAND_QUERIES), slice(max(start - radius, 0), start + _BAND_QUERIES + radius)
        mask = ((places[own, None] - places[near]).abs() <= radius) & live[:, None, None, near]
        out[:, :, own] = functional.scaled_dot_product_attention(
            q[:, :, own], k[:, :, near], v[:, :, near], mask, scale=scale
        )
    return out
