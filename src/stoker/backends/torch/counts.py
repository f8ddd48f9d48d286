"""How often each reply has used each token. The counts stay on the device, so a step sends only its new tokens."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.runner import History, Penalties
from stoker.backends.torch.device import Device, Parcel

_IN_PROMPT, _IN_REPLY = 1, 2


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
