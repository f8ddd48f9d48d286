"""A link's cache kernels against their references on the CPU, on a real card or in Triton's interpreter."""

import numpy as np
import torch

from stoker.backends.experts import lookup
from stoker.backends.experts.link import DeviceLink
from stoker.system.memory import PAGE, untouched

REFUSED = "the system refused to pin memory"
_LAYERS, _EXPERTS, _SLOTS, _ROUTED = 3, 11, 19, 3
_BLOB_BYTES = 133 * PAGE  # more than one pass of the gather's programs, and not a whole number of them


def check_cache_kernels(link: DeviceLink, steps: int = 8) -> str | None:
    """What went wrong, if anything."""
    rng = np.random.default_rng(0)
    memory = untouched(_EXPERTS * _BLOB_BYTES).reshape(_EXPERTS, -1)
    memory[:] = rng.integers(0, 256, memory.shape, np.uint8)
    with link.selected():
        if not link.pin(memory):
            return REFUSED
        try:
            return _compare(link, torch.from_numpy(memory), rng, steps)
        finally:
            link.release()
            link.unpin(memory)


def _compare(link: DeviceLink, source: torch.Tensor, rng: np.random.Generator, steps: int) -> str | None:
    ours, references = (
        lookup.CacheState.empty([_EXPERTS] * _LAYERS, _SLOTS, d) for d in (link.device, torch.device("cpu"))
    )
    for rates in (references.recent, references.steady):  # far enough apart that rounding breaks no tie
        rates.copy_(torch.tensor(rng.random(rates.shape)))
    blobs = torch.zeros((_SLOTS, _BLOB_BYTES + PAGE), dtype=torch.uint8, device=link.device)
    for step, layer in np.ndindex(steps, _LAYERS):
        ours.recent.copy_(references.recent)
        ours.steady.copy_(references.steady)
        rows = [rng.permutation(_EXPERTS)[:_ROUTED].tolist() for _ in range((1, 2, 13, 0, 1)[step % 5])]
        chosen = torch.tensor([*rows, [-1] * _ROUTED], dtype=torch.int32)
        quotas = torch.arange(_EXPERTS + 1, dtype=torch.int32) // (1 + step % 2)
        expected = lookup.look_up(references, layer, chosen, _SLOTS - 1, quotas, 0.2)
        found = link.look_up(ours, layer, chosen.to(link.device), _SLOTS - 1, quotas.to(link.device), 0.2)
        pairs = (
            (found, expected),
            (ours.slots, references.slots),
            (ours.owners, references.owners),
            (ours.moves[1], references.moves[1]),
        )
        if not all(torch.equal(a.cpu(), b) for a, b in pairs):
            return f"the lookup chose other slots than its reference, in step {step}"
        if not all(
            torch.allclose(a.cpu(), b) for a, b in ((ours.recent, references.recent), (ours.steady, references.steady))
        ):
            return f"the lookup's rates are not its reference's, in step {step}"
        link.gather(source, ours.moves, min(_EXPERTS, chosen.numel()), blobs)
        held, cached = blobs.cpu(), references.slots[layer] >= 0
        if held[:, _BLOB_BYTES:].any() or not torch.equal(
            held[references.slots[layer][cached], :_BLOB_BYTES], source[cached]
        ):
            return f"a slot does not hold its expert, in step {step}"
    return None
