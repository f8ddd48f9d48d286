"""From rows of logits to readings, on the device. It follows `native/sampler.cpp`, and never waits for the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stoker.backends.runner import Reading, Readout, Sampling
from stoker.backends.torch.device import Device, Parcel, Words
from stoker.backends.torch.limits import DRAWN_TOKENS, SORTED_LOGITS, rows_within
from stoker.checkpoint.weight import Floats

_GREEDY = Sampling(0, 0, 1, 0, 0)
_FLOAT = np.finfo(np.float32)


class DeviceSampler:
    """With `processed`, logprobs are of the distribution that was sampled; otherwise, of the model's own."""

    def __init__(self, device: Device, processed: bool) -> None:
        self._device, self._processed = device, processed

    def launch(self, logits: Tensor, readouts: Sequence[Readout], top: int | None) -> Tensor:
        """Overwrites `logits`. A row of the result is a token and, unless `top` is None, its logprob and the best."""
        vocabulary = logits.shape[1]
        settings = _settings(readouts, vocabulary)
        changes = _changes(readouts, vocabulary)
        given = np.array([-1 if isinstance(each.choice, Sampling) else each.choice for each in readouts], np.int32)
        if given.max() >= vocabulary:
            raise ValueError("a token is outside the vocabulary")
        tokens, sent, *edits = self._device.send(Parcel([given, settings, *changes]))
        if given.min() < 0:
            rewrite = top is not None and self._processed
            rows = logits.clone() if changes and top is not None and not rewrite else logits
            if changes:
                _adjust(rows, *edits)
            tokens = torch.where(tokens < 0, _sample(rows, settings, sent, rewrite), tokens)
            del rows
        column = tokens[:, None]
        if top is None:
            return column.float()
        logprobs = logits.log_softmax(-1)
        best, alternatives = logprobs.topk(min(top, vocabulary))
        return torch.cat(
            [column.float(), logprobs.gather(1, column.clamp(min=0).long()), alternatives.float(), best], 1
        )

    def collect(self, results: Sequence[Tensor], readouts: Sequence[Readout]) -> list[Reading]:
        """The step's one copy to the host."""
        table = self._device.fetch(results[0] if len(results) == 1 else torch.cat(list(results)))
        tokens, top = table[:, 0].astype(np.int32).tolist(), table.shape[1] // 2 - 1
        if top < 0:
            return [Reading(token) for token in tokens]
        readings = []
        for token, readout, (_, logprob, *rest) in zip(tokens, readouts, table.tolist(), strict=True):
            pairs = [(int(each), value) for each, value in zip(rest[:top], rest[top:], strict=True) if value > -np.inf]
            pairs.sort(key=lambda pair: (-pair[1], pair[0]))
            broken = readout.top is not None and np.isnan(logprob)
            readings.append(Reading(-1 if broken else token, logprob, tuple(pairs[: readout.top or 0])))
        return readings


def _settings(readouts: Sequence[Readout], vocabulary: int) -> Floats:
    """[scale, top k, top p, min p, uniform][row, 1]. A greedy row's scale is 0, and so is a top k that cuts nothing."""
    choices = [each.choice if isinstance(each.choice, Sampling) else _GREEDY for each in readouts]
    temperature, top_k, top_p, min_p, uniform = np.array(choices, np.float64).T
    warm = temperature > 0
    columns = (
        warm / temperature.clip(1e-30, 1e30),
        np.where(warm & (top_k >= 1) & (top_k < vocabulary), top_k, 0),
        np.where(warm, top_p, 1),
        np.where(warm, min_p.clip(0, 1), 0),
        uniform.clip(0, 1 - 2**-24),
    )
    return np.array(columns, np.float32)[..., None]


def _changes(readouts: Sequence[Readout], vocabulary: int) -> list[Words]:
    """The arguments of `_adjust`, or nothing. Places count from the first row's first logit."""
    drawn = [(row, each) for row, each in enumerate(readouts) if isinstance(each.choice, Sampling)]
    adjusted = [(row * vocabulary, each.adjustments) for row, each in drawn if each.adjustments]
    masked = [(row, each.allowed) for row, each in drawn if each.allowed is not None]
    if not adjusted and not masked:
        return []

    def places(tokens: Sequence[Sequence[int] | Mapping[int, float]]) -> NDArray[np.int32]:
        own = np.fromiter((token for row in tokens for token in row), np.int32)
        if len(own) and (own.min() < 0 or own.max() >= vocabulary):
            raise ValueError("a token is outside the vocabulary")
        return own + np.array([start for start, _ in adjusted], np.int32).repeat([len(row) for row in tokens])

    def terms(rows: Sequence[Mapping[int, float]]) -> tuple[Words, Words]:
        return places(rows), np.fromiter((term for row in rows for term in row.values()), np.float32)

    seen = [each.seen for _, each in adjusted]
    penalties = np.clip([each.repetition_penalty for _, each in adjusted], _FLOAT.tiny, _FLOAT.max).astype(np.float32)
    masks = np.full((len(readouts) if masked else 0, -(-vocabulary // 32)), -1, np.int32)
    for row, allowed in masked:
        masks[row] = 0
        masks[row, : len(allowed)] = allowed[: masks.shape[1]]
    return [
        *terms([each.bias for _, each in adjusted]),
        *(places(seen), penalties.repeat([len(row) for row in seen])),
        *terms([each.penalties for _, each in adjusted]),
        masks,
    ]


def _adjust(logits: Tensor, *edits: Tensor) -> None:
    biased, biases, seen, repetition, penalised, penalties, masks = edits
    flat = logits.view(-1)
    if len(biased):
        flat.index_add_(0, biased, biases)
    if len(seen):
        values = flat.index_select(0, seen)
        lowered = torch.where(values > 0, values / repetition, values * repetition)
        lowered.clamp_(float(_FLOAT.min), float(_FLOAT.max))
        flat.index_copy_(0, seen.long(), torch.where(values.isfinite(), lowered, values))
    if len(penalised):
        flat.index_add_(0, penalised, penalties)
    if len(masks):
        bits = masks.view(torch.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8, device=masks.device)
        logits.masked_fill_((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _sample(logits: Tensor, settings: Floats, sent: Tensor, rewrite: bool) -> Tensor:
    """`sent` is `settings` on the device. With `rewrite`, logits become those of the distribution that was sampled."""
    largest, tokens = logits.max(-1, keepdim=True)
    if settings[0].any():
        scale, top_k, top_p, min_p, uniform = sent
        weights = (logits - largest).mul_(scale).exp_()
        by_count, by_mass = settings[1] > 0, settings[2] < 1
        depth = logits.shape[1] if (by_mass & ~by_count).any() else int(settings[1].max())
        if depth:
            run = rows_within(SORTED_LOGITS, depth)
            for block in zip(*(each.split(run) for each in (logits, weights, top_k, top_p)), strict=True):
                _truncate(depth, *block)
        if settings[3].any():
            weights.masked_fill_(weights < min_p, 0)
        tokens = torch.where(scale > 0, _draw(weights, uniform), tokens)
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


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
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
