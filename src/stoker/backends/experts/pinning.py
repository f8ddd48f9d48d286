"""Pinning filled layers, within a budget. Pinning memory before it is filled would first zero every page."""

import logging
from collections.abc import Sequence

from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import Link
from stoker.planning.memory_plan import human

log = logging.getLogger("stoker")

_GIVEN_BACK = 8  # one layer in this many: after a refusal the driver has nothing left for its own needs


def pin_layers(layers: Sequence[tuple[Link, Layer]], budget: int) -> None:
    pinned: list[tuple[Link, Layer]] = []
    spent, why = 0, f"the budget is {human(budget)} (--pinned-memory)"
    for link, layer in layers:
        memory = layer.store.blobs
        if spent + memory.nbytes > budget:
            continue
        with link.selected():
            if not link.pin(memory):
                why = f"the system refused more than {human(spent)} (see `ulimit -l`, or WSL2's memory setting)"
                for _ in range(-(-len(pinned) // _GIVEN_BACK)):
                    owner, last = pinned.pop()
                    owner.unpin(last.store.blobs)
                break
        pinned.append((link, layer))
        spent += memory.nbytes
    for _, layer in pinned:
        layer.pinned = True
    if left := len(layers) - len(pinned):
        log.warning("%d of %d layers' experts are not pinned, so they are slower to copy: %s.", left, len(layers), why)
