"""What ranks must have in common, and what each makes of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

import stoker
from stoker.backends.parallel.messages import Terms
from stoker.config import Config
from stoker.graph.cache import CacheLayout
from stoker.graph.ops.lookup import Lookup
from stoker.graph.ops.products import LowRank
from stoker.graph.program import Program, Weighted
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Placement
from stoker.system.resources import usable_cores

_SHARED_SETTINGS = ("tensor_parallel_size", "nnodes", "kv_cache_dtype", "quant", "draft_tokens")
_SAMPLED_WEIGHTS = 16
_UNHASHED = ("inputs", "outputs", "decay_rates")  # the last bits of those rates depend on the processor's `exp`


def local_ranks(config: Config) -> range:
    return range(config.node_rank * config.local_ranks, (config.node_rank + 1) * config.local_ranks)


def identity(config: Config, program: Program, placement: Placement) -> dict[str, str]:
    return {
        "stoker's version": stoker.__version__,
        **{name: str(getattr(config, name)) for name in _SHARED_SETTINGS},
        "draft": "on" if config.asks_for_drafts else "off",
        "dtype": placement.dtype,
        "the kind of device": placement.stages[0].device.partition(":")[0],
        "the fingerprint of the model and its adapters": _fingerprint(program),
    }


def difference(ours: Mapping[str, str], theirs: Mapping[str, str], rank: int) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"{name} is {value!r} on rank 0, but {theirs.get(name)!r} on rank {rank}"
    return None


def terms_of(placement: Placement) -> Terms:
    memory = placement.memory
    assert memory.pool_slots is not None
    return Terms(memory.pool_slots, memory.context, placement.step_tokens, placement.sequences)


def least(offers: Sequence[Terms]) -> Terms:
    return Terms(
        tuple(map(min, zip(*(each.pool_slots for each in offers), strict=True))),
        min(each.context for each in offers),
        min(each.step_tokens for each in offers),
        min(each.sequences for each in offers),
    )


def on_own_device(config: Config, placement: Placement, rank: int) -> tuple[Config, Placement]:
    """A host's ranks take consecutive GPUs from the placement's, or share its cores."""
    ranks, (stage,) = local_ranks(config), placement.stages
    kind, _, first = stage.device.partition(":")
    if kind == "cuda":
        stage = replace(stage, device=f"cuda:{int(first or 0) + ranks.index(rank)}")
    threads = max(1, (config.threads or usable_cores()) // len(ranks))
    return replace(config, threads=threads), replace(placement, stages=(stage,))


def on_terms(placement: Placement, terms: Terms) -> Placement:
    memory = replace(placement.memory, pool_slots=terms.pool_slots, context=terms.context)
    return replace(placement, memory=memory, step_tokens=terms.step_tokens, sequences=terms.sequences)


def within_slots(memory: MemoryPlan, layout: CacheLayout) -> MemoryPlan:
    """The scheduler counts rank 0's bytes, which another host's smaller pools may have cut."""
    assert memory.pool_slots is not None
    held = sum(slots * size for slots, size in zip(memory.pool_slots, layout.slot_bytes, strict=True))
    return replace(memory, cache_bytes=min(memory.cache_bytes, held), idle_bytes=min(memory.idle_bytes, held))


def _fingerprint(program: Program) -> str:
    """Of every shape, format and small tensor, and of a row from each adapter matrix and from some of the weights."""
    digest = hashlib.sha256()
    every = program.projections()
    sampled = every[:: max(1, len(every) // _SAMPLED_WEIGHTS)]
    for op in program.ops:
        digest.update(repr((type(op).__name__, [value.width for value in op.outputs])).encode())
        for value in (getattr(op, field.name) for field in fields(op) if field.name not in _UNHASHED):
            if isinstance(op, Weighted) and value is op.projections:
                digest.update(repr([(each.weight.shape, each.weight.format.name) for each in value]).encode())
            elif isinstance(op, Lookup) and value is op.shards:
                digest.update(repr([(each.shape, each.format.name) for each in value]).encode())
            elif isinstance(op, LowRank):
                sampled += op.adapter_matrices
            elif isinstance(value, np.ndarray):
                digest.update(_rounded(value))
            else:
                digest.update((f"{value:.5g}" if isinstance(value, float) else repr(value)).encode())
    for each in sampled:
        digest.update(each.weight.float_rows(0, 1).tobytes())
    return digest.hexdigest()[:12]


def _rounded(values: np.ndarray) -> bytes:
    """To 8 bits of precision, as rope's frequencies come from the processor's `pow`."""
    return (values.astype(np.float32).view(np.uint32) + 0x8000 >> 16).tobytes()
