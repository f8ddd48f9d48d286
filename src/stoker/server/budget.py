"""How one memory budget is shared among several models, as a pure function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.loader.survey import Facts
from stoker.placement.memory_plan import human, plan_memory

# Room for a coding agent's prompt. A model gets this much even if others must leave to make way for it.
_PROMISED_CONTEXT = 32768


class Share(NamedTuple):
    """What a model holds of the budget while it is loaded, the part of that for its cache, and the context it gives."""

    total: int
    cache: int
    context: int


def share_out(models: Sequence[tuple[Config, Facts]], budget: int) -> list[Share]:
    """If all can be loaded at once, their caches also get equal parts of what is left over."""
    least = [(facts.weight_bytes + facts.activation_bytes, _least_cache(config, facts)) for config, facts in models]
    spare = max(0, budget - sum(map(sum, least))) // len(models)
    shares = []
    for (config, facts), (resident, wanted) in zip(models, least, strict=True):
        cache = config.kv_cache_memory or min(wanted + spare, budget - resident)
        if cache <= 0 or resident + cache > budget:
            raise ConfigError(
                f"{config.name} needs {human(resident)} and {human(wanted)} of KV cache, "
                f"and the memory budget is {human(budget)}; see --memory-budget"
            )
        try:
            plan = plan_memory(replace(config, kv_cache_memory=cache), facts.layout, facts.own_context, 0, cache)
        except ConfigError as error:
            raise ConfigError(f"{config.name}: {error}") from None
        shares.append(Share(resident + cache, cache, plan.context))
    return shares


def _least_cache(config: Config, facts: Facts) -> int:
    context = config.max_model_len or min(facts.own_context, _PROMISED_CONTEXT)
    return config.kv_cache_memory or facts.layout.peak_bytes(context, config.step_tokens)
