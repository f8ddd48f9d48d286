"""From a model's outline and a machine to a plan. It reads, measures and logs nothing.

To weigh an alternative, it plans for a copy of the settings. What it chooses leaves only in the `Plan`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.cache import CacheMap
from stoker.graph.drafter import DrafterProgram
from stoker.graph.program import Program
from stoker.planning.cpu_plan import plan_cpu
from stoker.planning.devices import idle_flags, map_layers
from stoker.planning.experts import ExpertSizes, check_host_budget
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import check_context
from stoker.planning.plan import Allowance, ModelOutline, Plan

_REWARD_CONTEXT = 8192  # unless its own is shorter, or a longer one is asked for
_UNLIMITED = Allowance()


def plan_model(model: ModelOutline, hardware: Hardware, allowance: Allowance = _UNLIMITED) -> Plan:
    """`hardware` has only the GPUs that may be used, as `devices.py` picks them. Raises ConfigError."""
    if not model.draft or model.config.draft_model:
        return _plan(model, hardware, allowance)
    # Its own drafter was not asked for by name, so nothing may be given up for it.
    alone = _plan(replace(model, draft=None), hardware, allowance)
    if model.config.guesses(native=alone.placement.native):
        with suppress(ConfigError):
            if not (plan := _plan(model, hardware, allowance)).notices:
                return plan
    return alone


def _plan(model: ModelOutline, hardware: Hardware, allowance: Allowance) -> Plan:
    config = _settings(model, allowance)
    reward = _plan_reward(model.reward, config, hardware) if model.reward else None
    left = _without(hardware, reward.taken_apart) if reward else hardware
    program = model.draft.exposing(model.program) if isinstance(model.draft, DrafterProgram) else model.program
    place = partial(_place_ranks if config.tensor_parallel_size > 1 else _place, config, program, model.draft)
    plan = _around_tower(model.vision, place, left, allowance.images) if model.vision else place(left)
    return replace(plan, hardware=hardware, reward=reward)


def warnings_of(config: Config, plan: Plan) -> list[str]:
    """For whoever acts on the plan to log."""
    flags = idle_flags(config) if plan.placement.on_cpu else []
    idle = [f"the model runs on the CPU, so these have no effect: {', '.join(flags)}"] if flags else []
    if config.moe_cpu_layers and "--moe-cpu-layers" not in flags:
        idle.append("--moe-cpu-layers has no effect: the CPU's share of each layer is always chosen as it runs")
    return [*idle, *plan.notices]


def _settings(model: ModelOutline, allowance: Allowance) -> Config:
    model = suited(model) if allowance.several else model
    config, program = model.config, model.program
    if config.asks_for_drafts and not program.head:
        raise ConfigError(f"{config.model} does not generate text, so it has no use for --draft")
    return replace(
        config,
        max_num_batched_tokens=step_tokens_of(model),
        kv_cache_memory=config.kv_cache_memory or allowance.cache_bytes,
        expert_memory=config.expert_memory or allowance.expert_bytes,
        gpu_memory_utilization=allowance.gpu_fraction or config.gpu_memory_utilization,
    )


def suited(model: ModelOutline) -> ModelOutline:
    """With settings that were given for several models: the context is a cap, and only one that generates drafts."""
    config, program = model.config, model.program
    context = config.max_model_len and min(config.max_model_len, program.context)
    draft = config.draft if program.head or model.draft else None
    return replace(model, config=replace(config, max_model_len=context, draft=draft))


def step_tokens_of(model: ModelOutline) -> int | None:
    """None if the choice is open. An encoder's texts are never cut into chunks, so its step holds the longest."""
    config, program = model.config, model.program
    if program.causal or config.max_num_batched_tokens:
        return config.max_num_batched_tokens
    return max(config.step_tokens, config.max_model_len or program.context)


def _plan_reward(reward: ModelOutline, judged: Config, hardware: Hardware) -> Plan:
    """Its cache is capped, so that the rest of memory is the main model's."""
    context = min(reward.program.context, max(_REWARD_CONTEXT, judged.max_model_len or 0))
    cache = CacheMap(reward.program, reward.config.kv_cache_dtype).layout.peak_bytes(2 * context, context)
    bounded = replace(reward, config=replace(reward.config, max_model_len=context))
    return plan_model(bounded, hardware, Allowance(cache or None))


def _around_tower(
    tower: Mapping[str, int], place: Callable[[Hardware], Plan], hardware: Hardware, allowed: bool
) -> Plan:
    """A model that fits only without its tower is planned without, with a notice."""
    try:
        rest = place(_without(hardware, tower)) if allowed else None
    except ConfigError:
        rest = None
    if not rest:
        alone, size = place(hardware), human(sum(tower.values()))
        notice = f"images are refused, for want of {size}; --max-image-tokens and --image-cache-memory lower the need"
        return replace(alone, notices=(*alone.notices, notice))
    unlisted, budgets = dict(tower), []
    for budget in rest.budgets:
        size_here = unlisted.pop(budget.device, 0)
        budgets.append(replace(budget, free=budget.free + size_here, items={**budget.items, "vision": size_here}))
    return replace(rest, budgets=tuple(budgets), images=True)


def _without(hardware: Hardware, taken: Mapping[str, int]) -> Hardware:
    gpus = tuple(replace(gpu, free=max(0, gpu.free - taken.get(gpu.device, 0))) for gpu in hardware.gpus)
    return replace(hardware, ram=max(0, hardware.ram - taken.get("cpu", 0)), gpus=gpus)


def _place(config: Config, program: Program, draft: Program | None, hardware: Hardware) -> Plan:
    """In one process."""
    check_context(config, program.context)
    check_host_budget(ExpertSizes.of(program.body), config.expert_memory)
    if config.device_map:
        map_layers(config.device_map, len(program.layers()))
    if not hardware.gpus:
        return plan_cpu(config, program, hardware, draft)
    from stoker.planning.gpu_plan import plan_gpus

    try:
        return plan_gpus(config, program, hardware, draft)
    except ConfigError as refusal:
        if config.device != "auto" or config.device_map or config.tensor_parallel_size > 1:
            raise
        try:
            plan = plan_cpu(config, program, hardware, draft)
        except ConfigError:
            raise refusal from None
        return replace(plan, notices=(f"running on the CPU alone, because {refusal}", *plan.notices))


def _place_ranks(config: Config, program: Program, draft: Program | None, hardware: Hardware) -> Plan:
    """One placement that fits every rank of this host."""
    from stoker.graph.shard import CannotShard, shard_program

    count, gpus, size = config.local_ranks, hardware.gpus, config.tensor_parallel_size
    first = config.node_rank * count
    try:
        shards = [shard_program(program, first + index, size) for index in range(count)]
    except CannotShard as error:
        if config.nnodes > 1:
            raise ConfigError(str(error)) from None
        plan = _place(replace(config, tensor_parallel_size=1), program, draft, hardware)
        notice = f"{error}, so layers are placed whole, without tensor parallelism"
        return replace(plan, notices=(notice, *plan.notices))
    if gpus and [gpu.device for gpu in gpus[:count]] != [f"cuda:{int(gpus[0].device[5:]) + n}" for n in range(count)]:
        raise ConfigError(
            f"tensor_parallel_size needs {count} GPUs in a row on this host, and it has "
            f"{', '.join(gpu.device for gpu in gpus)}"
        )
    lacks_bf16 = config.dtype == "auto" and not all(gpu.bf16 for gpu in gpus[:count])
    config = replace(config, backend="torch", dtype="float16" if lacks_bf16 else config.dtype)

    def plans(config: Config) -> list[Plan]:
        shares = (replace(hardware, ram=hardware.ram // count, gpus=gpus[n : n + 1]) for n in range(count))
        drafts = [None if first else draft, *[None] * (count - 1)]
        return [_place(config, *each) for each in zip(shards, drafts, shares, strict=True)]

    alone = [plan.placement for plan in plans(config)]
    step_tokens, sequences = min(each.step_tokens for each in alone), min(each.sequences for each in alone)
    agreed = plans(replace(config, max_num_batched_tokens=step_tokens, max_num_seqs=sequences))
    memories, own = [plan.placement.memory for plan in agreed], agreed[0].placement
    slots = tuple(map(min, *(each.pool_slots or () for each in (*memories, own.memory))))
    memory = replace(own.memory, context=min(each.context for each in memories), pool_slots=slots)
    budgets = tuple(budget for plan in agreed for budget in plan.budgets)
    return replace(agreed[0], placement=replace(own, memory=memory, ranks=size), budgets=budgets)
