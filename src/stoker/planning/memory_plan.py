"""How memory is shared out, as a pure function of the model, the settings and what is free."""

from bisect import bisect_right
from dataclasses import dataclass

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.cache import CacheLayout

_MAX_SNAPSHOT_BYTES = 2 << 30  # one is taken every 512 tokens, and few of those are ever used
SHARE_OF_FREE = 0.8
SHORTEST_CONTEXT = 256


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    cache_bytes: int
    idle_bytes: int
    snapshot_bytes: int
    pool_slots: tuple[int, ...] | None = None  # of each pool, where memory is not taken as it is needed


def check_context(config: Config, own_context: int) -> None:
    if config.max_model_len and config.max_model_len > own_context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model's own context is {own_context} tokens"
        )


def plan_memory(config: Config, layout: CacheLayout, own_context: int, model_bytes: int, available: int) -> MemoryPlan:
    """`model_bytes` is the weights and the activations' peak."""
    check_context(config, own_context)
    if model_bytes > available:
        raise ConfigError(
            f"{config.model} needs {human(model_bytes)} of memory, and {human(available)} is free; "
            f"it would fit with weights over {human(model_bytes - available)} smaller: use a quantised file or --quant"
        )
    if not layout.slot_bytes:  # an encoder keeps nothing
        return MemoryPlan(config.max_model_len or own_context, 0, 0, 0)
    free = available - model_bytes
    if (config.kv_cache_memory or 0) > free:
        raise ConfigError(f"kv_cache_memory is more than the {human(free)} that is free beside the model")
    cache = config.kv_cache_memory or int(free * SHARE_OF_FREE)

    def needs(tokens: int) -> int:
        return layout.peak_bytes(tokens, config.step_tokens)

    fits = bisect_right(range(1, own_context + 1), cache, key=needs)
    wanted = config.max_model_len or min(own_context, SHORTEST_CONTEXT)
    if wanted > fits:
        raise ConfigError(
            f"a context of {wanted} tokens needs {human(needs(wanted))} of KV cache, "
            f"and the {human(cache)} available holds {fits}, so it is {human(needs(wanted) - cache)} short"
        )
    if (reserved := config.kv_reserve_tokens) and needs(reserved) > cache:
        raise ConfigError(
            f"kv_reserve_tokens needs {human(needs(reserved))} of KV cache, and the {human(cache)} available "
            f"holds {bisect_right(range(1, reserved), cache, key=needs)} tokens"
        )
    idle = cache if config.prefix_cache_memory is None else config.prefix_cache_memory
    idle = min(idle, cache) if config.reuses_prefixes else 0
    snapshots = idle // 2 if layout.state_bytes else 0
    if config.prefix_cache_n:
        snapshots = min(snapshots, config.prefix_cache_n * layout.state_bytes)
    elif config.prefix_cache_memory is None:
        snapshots = min(snapshots, max(_MAX_SNAPSHOT_BYTES, 16 * layout.state_bytes))
    return MemoryPlan(config.max_model_len or fits, cache, idle, snapshots)
