"""How one memory budget is shared among several models, by their headers. With GPUs it is of their memory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.cache import CacheMap
from stoker.graph.program import Program
from stoker.llm.draft import draft_config
from stoker.llm.opening import open_adapted, open_program
from stoker.llm.reward_settings import reward_memory
from stoker.llm.vision.outline import outline_tower, reserved_for
from stoker.planning.hardware import Hardware
from stoker.planning.plan import Plan
from stoker.planning.planner import has_reserve, plan_around, plan_model, suited, without

# Room for a coding agent's prompt. A model gets this much even if others must leave to make way for it.
_PROMISED_CONTEXT = 32768
_SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class Share:
    """What a model holds of the budget while it is loaded, the settings that keep it to that, and its context."""

    total: int
    config: Config
    context: int
    generates: bool = True


class _Model(NamedTuple):
    config: Config
    program: Program
    draft: Program | None
    reserved: Mapping[str, int]  # for a vision tower
    reward: Mapping[str, int]


def budget_of(asked: int | None, hardware: Hardware) -> int:
    free = _free(hardware)
    if asked and asked > free:
        raise ConfigError(f"memory_budget is more than the {human(free)} that is free")
    return asked or int(free * _SHARE_OF_FREE)


def share_out(configs: Sequence[Config], hardware: Hardware, asked: int | None) -> list[Share]:
    """If the models that can have company all fit at once, their caches get equal parts of what is left over."""
    budget, models = budget_of(asked, hardware), [_open(config, hardware) for config in configs]
    least = [_in_company(model, hardware, budget) for model in models]
    company = [share.total for share in least if share]
    spare = max(0, budget - sum(company)) // max(1, len(company))
    return [
        (_in_company(model, hardware, budget, spare) or share) if share else _alone(model, hardware, asked)
        for model, share in zip(models, least, strict=True)
    ]


def _open(config: Config, hardware: Hardware) -> _Model:
    draft, (checkpoint, program, _) = draft_config(config), open_adapted(config)
    reserved = reserved_for(outline_tower(config, checkpoint))
    return _Model(
        suited(config, program),
        program,
        open_program(draft)[1] if draft else None,
        reserved,
        reward_memory(config, hardware),
    )


def _in_company(model: _Model, hardware: Hardware, budget: int, spare: int = 0) -> Share | None:
    """None if the budget cannot hold all of the model and the context that it is promised."""
    config, program, draft, reserved, reward = model
    if draft:  # its cache grows in step with the model's
        own, drafts = (
            CacheMap(each, config.kv_cache_dtype).layout.peak_bytes(_PROMISED_CONTEXT, 1) for each in (program, draft)
        )
        spare = spare * own // (own + drafts)
    promised = max(config.max_model_len or min(program.context, _PROMISED_CONTEXT), config.kv_reserve_tokens or 0)
    cache = CacheMap(program, config.kv_cache_dtype).layout.peak_bytes(promised, config.step_tokens) + spare
    capped = replace(config, kv_cache_memory=config.kv_cache_memory or cache or None)
    try:
        plan = plan_around(reserved, partial(plan_model, capped, program, draft=draft), without(hardware, reward))
    except ConfigError:
        return None
    counted = [each for each in plan.budgets if (each.device != "cpu") == bool(hardware.gpus)]
    total = sum(sum(each.items.values()) for each in counted) + _counted(reward, hardware)
    fits = total <= budget and _is_whole(plan, hardware)
    return Share(total, capped, plan.placement.memory.context, bool(program.head)) if fits else None


def _is_whole(plan: Plan, hardware: Hardware) -> bool:
    """Whether it gave up nothing for want of memory."""
    return not plan.notices and (not hardware.gpus or plan.placement.experts.strategy == "resident")


def _alone(model: _Model, hardware: Hardware, asked: int | None) -> Share:
    """It has the machine, or the budget that was asked for, to itself."""
    config, program, draft, reserved, reward = model
    if asked and hardware.gpus:
        if (taken := _counted(reward, hardware)) >= asked:
            raise ConfigError(f"the reward model needs {human(taken)}, which is all of --memory-budget")
        config = replace(config, gpu_memory_utilization=(asked - taken) / (_free(hardware) - taken))
    try:
        machine = replace(hardware, ram=asked) if asked and not hardware.gpus else hardware
        plan = plan_around(reserved, partial(plan_model, config, program, draft=draft), without(machine, reward))
    except ConfigError as error:
        within = f", within a --memory-budget of {human(asked)}" if asked else ""
        raise ConfigError(f"{config.name}{within}: {error}") from None
    if reserved and not has_reserve(plan):
        logging.getLogger("stoker").warning("%s: %s", config.name, plan.notices[-1])
        config = replace(config, text_only=True)
    placement = plan.placement
    if asked and not hardware.gpus:
        experts = config.expert_memory or placement.experts.host_bytes
        config = replace(config, kv_cache_memory=placement.memory.cache_bytes or None, expert_memory=experts)
    return Share(budget_of(asked, hardware), config, placement.memory.context, bool(program.head))


def _counted(taken: Mapping[str, int], hardware: Hardware) -> int:
    return sum(size for device, size in taken.items() if (device != "cpu") == bool(hardware.gpus))


def _free(hardware: Hardware) -> int:
    return sum(gpu.free for gpu in hardware.gpus) or hardware.ram
