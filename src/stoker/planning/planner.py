"""From a model, its settings and a machine to a plan. It reads nothing and measures nothing."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.graph.shard import shard_program
from stoker.planning.cpu_plan import plan_cpu
from stoker.planning.devices import idle_flags, map_layers
from stoker.planning.experts import ExpertSizes, check_host_budget
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import check_context
from stoker.planning.plan import Plan

_ITEM = "vision"
log = logging.getLogger("stoker")


def plan_model(config: Config, program: Program, hardware: Hardware, draft: Program | None = None) -> Plan:
    """`hardware` has only the GPUs that may be used, as `devices.py` picks them."""
    check_context(config, program.context)
    check_host_budget(ExpertSizes.of(program.body), config.expert_memory)
    if config.device_map:
        map_layers(config.device_map, len(program.layers()))
    if not hardware.gpus:
        return plan_cpu(config, program, hardware.ram, draft)
    from stoker.planning.gpu_plan import plan_gpus

    try:
        return plan_gpus(config, program, hardware, draft)
    except ConfigError as refusal:
        if config.device != "auto" or config.device_map or config.tensor_parallel_size > 1:
            raise
        try:
            plan = plan_cpu(config, program, hardware.ram, draft)
        except ConfigError:
            raise refusal from None
        return replace(plan, notices=(f"running on the CPU alone, because {refusal}", *plan.notices))


def plan_around(reserved: Mapping[str, int], plan: Callable[[Hardware], Plan], hardware: Hardware) -> Plan:
    """`reserved` has bytes by device. A model that fits only without them is planned without, with a notice."""
    if not reserved:
        return plan(hardware)
    try:
        rest = plan(without(hardware, reserved))
    except ConfigError:
        alone, size = plan(hardware), human(sum(reserved.values()))
        notice = f"images are refused, for want of {size}; --max-image-tokens and --image-cache-memory lower the need"
        return replace(alone, notices=(*alone.notices, notice))
    unlisted, budgets = dict(reserved), []
    for budget in rest.budgets:
        size_here = unlisted.pop(budget.device, 0)
        budgets.append(replace(budget, free=budget.free + size_here, items={**budget.items, _ITEM: size_here}))
    return replace(rest, budgets=tuple(budgets))


def without(hardware: Hardware, taken: Mapping[str, int]) -> Hardware:
    gpus = tuple(replace(gpu, free=max(0, gpu.free - taken.get(gpu.device, 0))) for gpu in hardware.gpus)
    return replace(hardware, ram=max(0, hardware.ram - taken.get("cpu", 0)), gpus=gpus)


def has_reserve(plan: Plan) -> bool:
    return any(_ITEM in budget.items for budget in plan.budgets)


def plan_ranks(config: Config, program: Program, hardware: Hardware, draft: Program | None = None) -> Plan:
    """Its stage is the first rank's, and the others take the GPUs that follow. Raises `CannotShard`."""
    count, gpus = config.local_ranks, hardware.gpus
    first = config.node_rank * count
    shards = [shard_program(program, first + index, config.tensor_parallel_size) for index in range(count)]
    if gpus and [gpu.device for gpu in gpus[:count]] != [f"cuda:{int(gpus[0].device[5:]) + n}" for n in range(count)]:
        raise ConfigError(
            f"tensor_parallel_size needs {count} GPUs in a row on this host, and it has "
            f"{', '.join(gpu.device for gpu in gpus)}"
        )
    config = replace(config, backend="torch")
    if config.dtype == "auto" and not all(gpu.bf16 for gpu in gpus[:count]):
        config = replace(config, dtype="float16")

    def plans(config: Config) -> list[Plan]:
        shares = (replace(hardware, ram=hardware.ram // count, gpus=gpus[n : n + 1]) for n in range(count))
        drafts = [None if first else draft, *[None] * (count - 1)]
        return [plan_model(config, *each) for each in zip(shards, shares, drafts, strict=True)]

    alone = [plan.placement for plan in plans(config)]
    step_tokens, sequences = min(each.step_tokens for each in alone), min(each.sequences for each in alone)
    agreed = plans(replace(config, max_num_batched_tokens=step_tokens, max_num_seqs=sequences))
    memories, own = [plan.placement.memory for plan in agreed], agreed[0].placement
    slots = tuple(map(min, *(each.pool_slots or () for each in (*memories, own.memory))))
    memory = replace(own.memory, context=min(each.context for each in memories), pool_slots=slots)
    budgets = tuple(budget for plan in agreed for budget in plan.budgets)
    return replace(agreed[0], placement=replace(own, memory=memory), budgets=budgets)


def suited(config: Config, program: Program) -> Config:
    """An encoder's texts are never cut into chunks, so by default a step holds the longest."""
    if config.draft and not program.head:
        raise ConfigError(f"{config.model} does not generate text, so it has no use for --draft")
    if program.causal or config.max_num_batched_tokens is not None:
        return config
    return replace(config, max_num_batched_tokens=max(config.step_tokens, config.max_model_len or program.context))


def place(
    config: Config, program: Program, hardware: Hardware, draft: Program | None = None, reserved: Mapping[str, int] = {}
) -> tuple[Config, Plan]:
    """The config that comes back has the plan's choices in it. `reserved` is for a vision tower."""
    plan, config = None, suited(config, program)
    if config.tensor_parallel_size > 1:
        from stoker.graph.shard import CannotShard

        try:
            plan = plan_around(reserved, partial(plan_ranks, config, program, draft=draft), hardware)
            config = replace(config, backend="torch")
        except CannotShard as error:
            if config.nnodes > 1:
                raise ConfigError(str(error)) from None
            log.warning("%s, so layers are placed whole, without tensor parallelism", error)
            config = replace(config, tensor_parallel_size=1)
    plan = plan or plan_around(reserved, partial(plan_model, config, program, draft=draft), hardware)
    placement = plan.placement
    if all(stage.device == "cpu" for stage in placement.stages) and (flags := idle_flags(config)):
        log.warning("the model runs on the CPU, so these have no effect: %s", ", ".join(flags))
    for notice in plan.notices:
        log.warning("%s", notice)
    return replace(config, max_num_seqs=placement.sequences, max_num_batched_tokens=placement.step_tokens), plan
