"""From rows of logits to readings, on the device. Only `collect` waits for it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.runner import History, Penalties, Reading, Readout, Sampling
from stoker.backends.torch.device import Device, Parcel, Words
from stoker.backends.torch.kernels import Draws, Edits, Kernels
from stoker.backends.torch.reference import sampling as reference
from stoker.checkpoint.weight import Floats

_IN_PROMPT, _IN_REPLY = 1, 2
_GREEDY = Sampling(0, 0, 1, 0, 0)
_bare_reading = lru_cache(1 << 15)(Reading)
_FLOAT = np.finfo(np.float32)


# How often each reply has used each token. The counts stay on the device, so a step sends only its new tokens.


class TokenCounts:
    """A row of `Edits.counts` for each of the histories that were used last. One that comes back is counted anew."""

    def __init__(self, device: Device, capacity: int, vocabulary: int) -> None:
        self._device, self._vocabulary = device, vocabulary
        self._table = device.empty((capacity, vocabulary), torch.int32)
        self._known: OrderedDict[History, list[int]] = OrderedDict()  # a slot, and how much of the reply it has

    def update(self, rows: Sequence[Penalties | None]) -> tuple[Tensor, NDArray[np.int32]]:
        """A table, and the slot in it of each of `rows` or -1. There may be no more of them than the capacity."""
        try:
            slots = np.array(self._catch_up(rows), np.int32)
        except BaseException:
            self._known.clear()
            raise
        guessing = [(row, each.history, each.guesses) for row, each in enumerate(rows) if each and each.guesses]
        if not guessing:
            return self._table, slots
        terms: list[int] = []
        for row, history, guesses in guessing:
            _count(terms, row, history, [*history.reply, *guesses], len(history.reply))
        table = self._table.index_select(0, self._device.send(Parcel([slots.clip(0)]))[0])
        self._add(table, np.array(terms, np.int32).reshape(-1, 3))
        return table, np.where(slots < 0, -1, np.arange(len(rows), dtype=np.int32))

    def _catch_up(self, rows: Sequence[Penalties | None]) -> list[int]:
        known, slots, fresh = self._known, list[int](), list[int]()
        news: list[int] = []
        prompts: list[NDArray[np.int32]] = []
        for each in rows:
            if each is None:
                slots.append(-1)
                continue
            history = each.history
            if entry := known.get(history):
                known.move_to_end(history)
            else:
                slot = len(known) if len(known) < len(self._table) else known.popitem(last=False)[1][0]
                entry = known[history] = [slot, 0]
                fresh.append(slot)
                prompts.append(np.stack(np.broadcast_arrays(slot, history.prompt, _IN_PROMPT), 1, dtype=np.int32))
            slot, counted = entry
            _count(news, slot, history, history.reply, counted)
            entry[1] = len(history.reply)
            slots.append(slot)
        for slot in fresh:
            self._table[slot].zero_()
        self._add(self._table, np.concatenate([np.array(news, np.int32).reshape(-1, 3), *prompts]))
        return slots

    def _add(self, table: Tensor, terms: NDArray[np.int32]) -> None:
        """Each of `terms` is a slot, a token and an amount."""
        slots, tokens, amounts = terms[terms[:, 1] < self._vocabulary].T
        if len(slots):
            table.view(-1).index_add_(0, *self._device.send(Parcel([slots * self._vocabulary + tokens, amounts])))


def _count(terms: list[int], slot: int, history: History, reply: list[int], counted: int) -> None:
    """Adds the terms for the tokens after the first `counted`, and for those that have left the window since."""
    for token in reply[counted:]:
        terms += slot, token, _IN_REPLY
    if history.window:
        for token in reply[history.first_counted(counted) : history.first_counted(len(reply))]:
            terms += slot, token, -_IN_REPLY


class Drawn(NamedTuple):
    """A row of `scores` is its token's logprob, the likeliest tokens, and their logprobs."""

    tokens: Tensor
    scores: Tensor | None

    @classmethod
    def join(cls, blocks: Sequence["Drawn"]) -> "Drawn":
        if len(blocks) == 1:
            return blocks[0]
        scores = [each.scores for each in blocks if each.scores is not None]
        return cls(torch.cat([each.tokens for each in blocks]), torch.cat(scores) if scores else None)


class DeviceSampler:
    """It keeps the penalties of `replies` at once, and a block has no more rows than that.

    With `processed`, logprobs are of the distribution that was sampled; otherwise, of the model's own.
    """

    def __init__(self, device: Device, kernels: Kernels, vocabulary: int, replies: int, processed: bool) -> None:
        self._device, self._kernels, self._processed = device, kernels, processed
        self._counts = TokenCounts(device, replies, vocabulary)

    def launch(self, logits: Tensor, readouts: Sequence[Readout], top: int | None) -> Drawn:
        """Overwrites `logits`. There are scores unless `top` is None."""
        vocabulary = logits.shape[1]
        given = np.array([-1 if type(each.choice) is Sampling else each.choice for each in readouts], np.int32)
        if given.max() >= vocabulary:
            raise ValueError("a token is outside the vocabulary")
        if given.min() >= 0:
            [tokens] = self._device.send(Parcel([given]))
        else:
            tokens = self._draw(logits, readouts, scored=top is not None)
            if given.max() >= 0:
                [sent] = self._device.send(Parcel([given]))
                tokens = torch.where(sent < 0, tokens, sent)
        if top is None:
            return Drawn(tokens, None)
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(1, tokens[:, None].clamp(min=0).long())
        best, alternatives = logprobs.topk(min(top, vocabulary))
        return Drawn(tokens, torch.cat([own, alternatives.float(), best], 1))

    def collect(self, drawn: Drawn, readouts: Sequence[Readout]) -> Callable[[], list[Reading]]:
        """Starts the copies to the host, and returns what waits for them."""
        tokens = self._device.download(drawn.tokens)
        if drawn.scores is None:
            return lambda: list(map(_bare_reading, tokens().tolist()))
        scores = self._device.download(drawn.scores)
        return lambda: list(map(_scored, readouts, tokens().tolist(), scores().tolist()))

    def _draw(self, logits: Tensor, readouts: Sequence[Readout], scored: bool) -> Tensor:
        vocabulary, rewrite = logits.shape[1], scored and self._processed
        settings, biases = _settings(readouts, vocabulary), _biases(readouts, vocabulary)
        penalties = [each.penalties if each.penalties and _applies(each.penalties) else None for each in readouts]
        edits: list[Words] = []
        if any(penalties) or any(each.allowed is not None for each in readouts):
            counts, slots = self._counts.update(penalties)
            edits = [slots, _terms(penalties), *_masks(readouts, vocabulary)]
        sent = self._device.send(Parcel([settings, *biases, *edits]))
        if (biases or edits) and scored and not rewrite:
            logits = logits.clone()
        if biases:
            logits.view(-1).index_add_(0, sent[1], sent[2])
        if edits:
            self._kernels.adjust(logits, Edits(counts, *sent[-len(edits) :]))
        draws = Draws(sent[0], settings)
        return reference.draw(logits, draws, rewrite) if rewrite else self._kernels.draw(logits, draws)


def _scored(readout: Readout, token: int, scores: list[float]) -> Reading:
    (logprob, *rest), top = scores, len(scores) // 2
    pairs = [(int(each), value) for each, value in zip(rest[:top], rest[top:], strict=True) if value > -np.inf]
    pairs.sort(key=lambda pair: (-pair[1], pair[0]))
    broken = readout.top is not None and np.isnan(logprob)
    return Reading(-1 if broken else token, logprob, tuple(pairs[: readout.top or 0]))


def _settings(readouts: Sequence[Readout], vocabulary: int) -> Floats:
    """As `Draws` has them."""
    choices = chain.from_iterable([each.choice if type(each.choice) is Sampling else _GREEDY for each in readouts])
    temperature, top_k, top_p, min_p, uniform = np.fromiter(choices, np.float64).reshape(-1, len(_GREEDY)).T
    warm = temperature > 0
    columns = (
        warm / temperature.clip(1e-30, 1e30),
        np.where(warm & (top_k >= 1) & (top_k < vocabulary), top_k, 0),
        np.where(warm, top_p, 1),
        np.where(warm, min_p.clip(0, 1), 0),
        uniform.clip(0, 1 - 2**-24),
    )
    return np.stack(columns, 1, dtype=np.float32)


def _biases(readouts: Sequence[Readout], vocabulary: int) -> list[Words]:
    """Places, counted from the first row's first logit, and what to add there; or nothing."""
    biased = {row: each.bias for row, each in enumerate(readouts) if each.bias}
    if not biased:
        return []
    tokens = np.fromiter(chain.from_iterable(biased.values()), np.int32)
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError("a token is outside the vocabulary")
    rows = np.fromiter(biased, np.int32).repeat([len(bias) for bias in biased.values()])
    terms = np.fromiter(chain.from_iterable(bias.values() for bias in biased.values()), np.float32)
    return [rows * vocabulary + tokens, terms]


def _applies(penalties: Penalties) -> bool:
    return bool(penalties.history.reply or penalties.guesses or len(penalties.history.prompt))


def _terms(rows: Sequence[Penalties | None]) -> Floats:
    terms = np.fromiter(chain.from_iterable([each[:3] if each else (0, 0, 1) for each in rows]), np.float64)
    terms[2::3] = terms[2::3].clip(_FLOAT.tiny, _FLOAT.max)
    return terms.astype(np.float32).reshape(-1, 3)


def _masks(readouts: Sequence[Readout], vocabulary: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """As `Edits` has them. A readout's own may end before the vocabulary does."""
    given = [(row, each.allowed) for row, each in enumerate(readouts) if each.allowed is not None]
    masks, masked = np.zeros((max(1, len(given)), -(-vocabulary // 32)), np.int32), np.full(len(readouts), -1, np.int32)
    for index, (row, allowed) in enumerate(given):
        masks[index, : len(allowed)], masked[row] = allowed[: masks.shape[1]], index
    return masks, masked
