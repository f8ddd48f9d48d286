"""Penalties, masks and the draw. They follow `native/sampler.cpp`, and never wait for the host."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels import Draws, Edits
from stoker.graph.limits import DRAWN_TOKENS, SORTED_LOGITS, rows_within

_LARGEST = torch.finfo(torch.float32).max


def adjust(logits: Tensor, edits: Edits) -> None:
    run = rows_within(SORTED_LOGITS, 2 * logits.shape[1])
    blocks = (each.split(run) for each in (logits, edits.slots, edits.penalties, edits.masked))
    for rows, slots, penalties, masked in zip(*blocks, strict=True):
        counts = edits.counts.index_select(0, slots.clamp(min=0)).mul_(slots[:, None] >= 0)
        presence, frequency, repetition = penalties.T[..., None]
        lowered = torch.where(rows > 0, rows / repetition, rows * repetition).clamp_(-_LARGEST, _LARGEST)
        torch.where((counts > 0) & rows.isfinite(), lowered, rows, out=rows)
        del lowered
        rows -= torch.addcmul(presence, frequency, counts >> 1).mul_(counts > 1)
        words = edits.masks.index_select(0, masked.clamp(min=0)).masked_fill_(masked[:, None] < 0, -1)
        bits = words.view(torch.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8, device=words.device)
        rows.masked_fill_((bits & 1).flatten(1)[:, : rows.shape[1]] == 0, -torch.inf)


def draw(logits: Tensor, draws: Draws, rewrite: bool = False) -> Tensor:
    """With `rewrite`, logits become those of the distribution that was sampled."""
    settings = draws.host_settings.T
    largest, tokens = logits.max(-1, keepdim=True)
    if settings[0].any():
        scale, top_k, top_p, min_p, uniform = draws.settings.T[..., None]
        weights = (logits - largest).mul_(scale).exp_()
        by_count, by_mass = settings[1] > 0, settings[2] < 1
        depth = logits.shape[1] if (by_mass & ~by_count).any() else int(settings[1].max())
        if depth:
            run = rows_within(SORTED_LOGITS, depth)
            for block in zip(*(each.split(run) for each in (logits, weights, top_k, top_p)), strict=True):
                _truncate(depth, *block)
        if settings[3].any():
            weights.masked_fill_(weights < min_p, 0)
        tokens = torch.where(scale > 0, _draw_weighted(weights, uniform), tokens)
        if rewrite:
            cut = (weights == 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
            logits.sub_(largest).mul_(torch.where(scale > 0, scale, 1)).masked_fill_(cut, -torch.inf)
    return torch.where(largest.isfinite(), tokens, -1).flatten().int()


def _truncate(depth: int, logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Zeroes weights outside the top k, then outside the nucleus. Both lie within the best `depth`, but for ties."""
    best, order = logits.topk(depth) if depth < logits.shape[1] else logits.sort(descending=True)
    least = torch.where(top_k > 0, best.gather(1, (top_k.long() - 1).clamp(min=0)), -torch.inf)
    weights.masked_fill_(logits < least, 0)
    ordered = weights.gather(1, order)
    del best, order
    short = (ordered.cumsum(-1) < top_p * weights.sum(-1, keepdim=True)).sum(-1, keepdim=True)
    weights.masked_fill_(weights < torch.where(top_p < 1, ordered.gather(1, short.clamp(max=depth - 1)), 0), 0)


def _draw_weighted(weights: Tensor, uniform: Tensor) -> Tensor:
    spare = -weights.shape[1] % DRAWN_TOKENS
    runs = (functional.pad(weights, (0, spare)) if spare else weights).unflatten(1, (-1, DRAWN_TOKENS))
    totals = runs.sum(-1)
    run, left = _pick(totals, uniform * totals.sum(-1, keepdim=True))
    return run * DRAWN_TOKENS + _pick(runs.gather(1, run[..., None].expand(-1, 1, DRAWN_TOKENS))[:, 0], left)[0]


def _pick(weights: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running total passes `target`, which is never at a weight of zero; and what is left of the target."""
    before = functional.pad(weights.cumsum(-1)[:, :-1], (1, 0))
    places = torch.arange(weights.shape[1], device=weights.device)
    chosen = (places * ((weights > 0) & (before <= target))).amax(-1, keepdim=True)
    return chosen, (target - before.gather(1, chosen)).clamp(min=0)
