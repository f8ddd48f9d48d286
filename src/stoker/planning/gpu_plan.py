"""The plan for a model on GPUs, with the CPU and RAM for what they cannot hold."""

from dataclasses import replace

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.arrangements import Arrangement, candidates, grow
from stoker.planning.cpu_plan import disk_notice
from stoker.planning.experts import ExpertSizes
from stoker.planning.footprint import Footprint
from stoker.planning.hardware import Hardware
from stoker.planning.ledger import EXPERT_SLOTS, HOST_EXPERTS, Ledger
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Budget, Dtype, ExpertPlan, Placement, Plan, Stage
from stoker.planning.refusal import refusal


def plan_gpus(config: Config, program: Program, hardware: Hardware, draft: Program | None) -> Plan:
    model = Footprint(program, config.kv_cache_dtype)
    drafter = Footprint(draft, config.kv_cache_dtype) if draft else None
    ledger = Ledger(config, hardware, model, drafter, _dtype(config, hardware))
    if chosen := next((each for each in candidates(ledger) if each.fits), None):
        return _plan(grow(chosen))
    raise refusal(ledger)


def _dtype(config: Config, hardware: Hardware) -> Dtype:
    lacking = [gpu for gpu in hardware.gpus if not gpu.bf16]
    if config.dtype == "bfloat16" and lacking:
        raise ConfigError(f"{lacking[0].device} ({lacking[0].name}) has no bfloat16; use --dtype float16")
    return config.dtype if config.dtype != "auto" else "float16" if lacking else "bfloat16"


def _plan(chosen: Arrangement) -> Plan:
    ledger, demand, runs = chosen.ledger, chosen.demand, chosen.runs
    config, model, notices = ledger.config, ledger.model, []
    *budgets, host = chosen.budgets
    budgets = [_with_every_slot(budget, model.experts(runs[budget.device])) for budget in budgets]
    device_bytes = {
        each.device: each.items.get(EXPERT_SLOTS, 0) + each.items.get("expert staging", 0) for each in budgets
    }
    device_bytes = {device: size for device, size in device_bytes.items() if size}

    in_ram, held = ledger.host_experts(demand, runs), host.items[HOST_EXPERTS]
    if held < in_ram.total_bytes and not config.expert_memory:
        notices.append(disk_notice(held, in_ram))
    if "cpu" in runs and not config.device_map:
        notices.append(f"{len(runs['cpu'])} of {len(model.layers)} layers do not fit on a GPU, and run on the CPU")
    pinnable = ledger.hardware.pinnable if config.pinned_memory is None else config.pinned_memory
    experts = ExpertPlan(
        demand.strategy,
        adaptive=config.moe_strategy == "auto" and demand.strategy == "offload",
        device_bytes=device_bytes,
        pinned_bytes=min(pinnable, held) if device_bytes else 0,
        host_bytes=held if held < in_ram.total_bytes else None,
        lent_bytes={
            gpu.device: ledger.prefill_reserve(demand, gpu) for gpu in chosen.gpus if gpu.device in device_bytes
        },
    )
    stages = tuple(
        Stage(device, ledger.cpu_backend if device == "cpu" else "torch", run) for device, run in runs.items()
    )
    placement = Placement(
        stages,
        _memory(chosen, model),
        demand.step_tokens,
        ledger.dtype,
        experts,
        demand.embed_on_host,
        demand.sequences,
    )
    draft = None
    if ledger.draft:
        stage, memory = replace(stages[-1], layers=ledger.draft.layers), _memory(chosen, ledger.draft)
        draft = replace(placement, stages=(stage,), memory=memory, experts=ExpertPlan(), embed_on_host=False)
    slots = sum(model.experts(runs[device]).cache_slots(size) for device, size in device_bytes.items())
    return Plan(placement, (*budgets, host), slots, draft, tuple(notices))


def _with_every_slot(budget: Budget, experts: ExpertSizes) -> Budget:
    """Layers move between GPUs whole, so one may be left with room for more than its share."""
    if not budget.items.get(EXPERT_SLOTS):
        return budget
    slots = min(sum(experts.counts), (budget.items[EXPERT_SLOTS] + budget.slack) // experts.slot_bytes)
    return replace(budget, items={**budget.items, EXPERT_SLOTS: slots * experts.slot_bytes})


def _memory(chosen: Arrangement, model: Footprint) -> MemoryPlan:
    """The pools are taken whole at start-up, so idle prefixes may fill them."""
    config, demand = chosen.ledger.config, chosen.demand
    total = chosen.ledger.cache_bytes(demand, model)
    idle = total if config.prefix_cache_memory is None else min(total, config.prefix_cache_memory)
    idle *= config.reuses_prefixes
    snapshots = demand.snapshots * model.layout.state_bytes if idle else 0
    return MemoryPlan(demand.context, total, idle, snapshots, chosen.ledger.pool_slots(demand, model))
