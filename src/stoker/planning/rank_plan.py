"""The plan for tensor parallelism: one placement that fits each of this host's ranks."""

from dataclasses import replace

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.graph.shard import shard_program
from stoker.planning.hardware import Hardware
from stoker.planning.plan import Plan
from stoker.planning.planner import plan_model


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
