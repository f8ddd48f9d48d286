"""How one memory budget is shared among several models, as a pure function. With GPUs it is of their memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.backends.native.cache import CacheMap
from stoker.backends.program import Program
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.placement.hardware import Hardware
from stoker.placement.memory_plan import human
from stoker.placement.plan import Plan
from stoker.placement.planner import plan_model

# Room for a coding agent's prompt. A model gets this much even if others must leave to make way for it.
_PROMISED_CONTEXT = 32768
_SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class Share:
    """What a model holds of the budget while it is loaded, the settings that keep it to that, and its context."""

    total: int
    config: Config
    context: int


def budget_of(asked: int | None, hardware: Hardware) -> int:
    free = _free(hardware)
    if asked and asked > free:
        raise ConfigError(f"memory_budget is more than the {human(free)} that is free")
    return asked or int(free * _SHARE_OF_FREE)


def share_out(models: Sequence[tuple[Config, Program]], hardware: Hardware, asked: int | None) -> list[Share]:
    """If the models that can have company all fit at once, their caches get equal parts of what is left over."""
    budget = budget_of(asked, hardware)
    least = [_in_company(config, program, hardware, budget) for config, program in models]
    company = [share.total for share in least if share]
    spare = max(0, budget - sum(company)) // max(1, len(company))
    return [
        (_in_company(config, program, hardware, budget, spare) or share)
        if share
        else _alone(config, program, hardware, asked)
        for (config, program), share in zip(models, least, strict=True)
    ]


def _in_company(config: Config, program: Program, hardware: Hardware, budget: int, spare: int = 0) -> Share | None:
    """None if the budget cannot hold all of the model and the context that it is promised."""
    promised = max(config.max_model_len or min(program.context, _PROMISED_CONTEXT), config.kv_reserve_tokens or 0)
    cache = CacheMap(program, config.kv_cache_dtype).layout.peak_bytes(promised, config.step_tokens) + spare
    capped = replace(config, kv_cache_memory=config.kv_cache_memory or cache)
    try:
        plan = plan_model(capped, program, hardware)
    except ConfigError:
        return None
    counted = [each for each in plan.budgets if (each.device != "cpu") == bool(hardware.gpus)]
    total = sum(sum(each.items.values()) for each in counted)
    return (
        Share(total, capped, plan.placement.memory.context) if total <= budget and _is_whole(plan, hardware) else None
    )


def _is_whole(plan: Plan, hardware: Hardware) -> bool:
    """Whether it gave up nothing for want of memory."""
    return not plan.notices and (not hardware.gpus or plan.placement.experts.strategy == "resident")


def _alone(config: Config, program: Program, hardware: Hardware, asked: int | None) -> Share:
    """It has the machine, or the budget that was asked for, to itself."""
    if asked and hardware.gpus:
        config = replace(config, gpu_memory_utilization=asked / _free(hardware))
    try:
        plan = plan_model(config, program, replace(hardware, ram=asked) if asked and not hardware.gpus else hardware)
    except ConfigError as error:
        within = f", within a --memory-budget of {human(asked)}" if asked else ""
        raise ConfigError(f"{config.name}{within}: {error}") from None
    placement = plan.placement
    if asked and not hardware.gpus:
        experts = config.expert_memory or placement.experts.host_bytes
        config = replace(config, kv_cache_memory=placement.memory.cache_bytes, expert_memory=experts)
    return Share(budget_of(asked, hardware), config, placement.memory.context)


def _free(hardware: Hardware) -> int:
    return sum(gpu.free for gpu in hardware.gpus) or hardware.ram
