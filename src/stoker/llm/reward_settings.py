"""The settings of `--reward-model`, and the memory that it leaves for the model that it judges."""

from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.config import Config
from stoker.errors import ModelError
from stoker.graph.cache import CacheMap
from stoker.graph.program import Program
from stoker.llm.opening import open_adapted
from stoker.planning.hardware import Hardware
from stoker.planning.planner import plan_model

_SHARED = ("hf_token", "offline", "threads", "device", "backend", "dtype", "kv_cache_dtype")
_CONTEXT = 8192  # unless its own is shorter, or a longer one is asked for

Opener = Callable[[Config], tuple[Checkpoint, Program, *tuple[object, ...]]]


def plan_reward(config: Config, opener: Opener = open_adapted) -> tuple[Config, Program]:
    """It runs as stored. Its cache is capped, so that the rest of memory is the main model's."""
    assert config.reward_model
    own = Config(model=config.reward_model, **{name: getattr(config, name) for name in _SHARED})
    try:
        program = opener(own)[1]
    except ModelError as error:
        raise ModelError(f"--reward-model: {error}") from None
    if program.head:
        raise ModelError(f"--reward-model needs a sequence classifier, and {own.model} generates text")
    context = min(program.context, max(_CONTEXT, config.max_model_len or 0))
    cache = CacheMap(program, own.kv_cache_dtype).layout.peak_bytes(2 * context, context)
    return replace(own, max_model_len=context, kv_cache_memory=cache or None), program


def reward_memory(config: Config, hardware: Hardware, opener: Opener = open_adapted) -> dict[str, int]:
    """The most that it takes on each device, if there is one."""
    if not config.reward_model:
        return {}
    plan = plan_model(*plan_reward(config, opener), hardware)
    return {each.device: sum(each.items.values()) for each in plan.budgets}
