"""The plan for a model that runs wholly on the CPU, where the cache takes memory only as it fills."""

from dataclasses import replace

from stoker.config import Config
from stoker.config.schema import human
from stoker.graph.buffers import activation_bytes
from stoker.graph.cache import CacheLayout, CacheMap
from stoker.graph.drafter import DrafterProgram
from stoker.graph.program import Program
from stoker.planning.experts import ExpertSizes, expert_ops
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import SHARE_OF_FREE, plan_memory
from stoker.planning.plan import Budget, Dtype, ExpertPlan, Placement, Plan, Stage

_USABLE_CONTEXT = 4096  # worth reading experts from disk for
_SHARE_FOR_EXPERTS = 0.85
_SHARE_IN_SLOTS = 0.4  # where torch on the CPU stands for a GPU


def plan_cpu(config: Config, program: Program, hardware: Hardware, draft: Program | None = None) -> Plan:
    experts, available = ExpertSizes.of(program.body), hardware.ram
    layout, weights, activations = _sizes(config, program)
    tiers, items = _tiers(config, experts), {"weights": weights - _stored_expert_bytes(program)}
    items |= {"activations": activations, "expert slots": sum(tiers.device_bytes.values())}
    draft_share = 0.0
    if draft:
        draft_layout, *draft_sizes = _sizes(config, draft)
        items["draft model"] = sum(draft_sizes)
        if isinstance(draft, DrafterProgram):
            layout = draft.beside(layout, draft_layout)
        else:
            draft_share = draft_layout.peak_bytes(_USABLE_CONTEXT, 1) / layout.peak_bytes(_USABLE_CONTEXT, 1)

    tokens = max(config.max_model_len or min(program.context, _USABLE_CONTEXT), config.kv_reserve_tokens or 0)
    cache = config.kv_cache_memory or layout.peak_bytes(tokens, config.step_tokens) / SHARE_OF_FREE
    room, notices = available - sum(items.values()) - int(cache * (1 + draft_share)), []
    held = min(experts.total_bytes, config.expert_memory or experts.total_bytes)
    if held > room and not config.expert_memory and config.tensor_parallel_size == 1:
        held = max(experts.least_host_bytes, int(room * _SHARE_FOR_EXPERTS))
        notices = [disk_notice(held, experts)] if held < experts.total_bytes else []
    items["experts"] = held

    taken = sum(items.values())
    for_draft = int(max(0, available - taken) * draft_share / (1 + draft_share))
    memory = plan_memory(config, layout, program.context, taken, available - for_draft)
    if config.tensor_parallel_size > 1:
        memory = replace(memory, pool_slots=tuple(memory.cache_bytes // size for size in layout.slot_bytes))
    stage = Stage("cpu", "torch" if config.backend == "torch" else "native", range(len(program.layers())))
    tiers = replace(tiers, host_bytes=held if held < experts.total_bytes else None)
    placement = Placement((stage,), memory, config.step_tokens, _dtype(config), tiers, sequences=config.sequences)
    items["cache, at most"], drafting = memory.cache_bytes, None
    if draft:
        least = draft_layout.peak_bytes(memory.context, config.step_tokens) if draft_share else 0
        own = replace(memory, cache_bytes=max(least, int(memory.cache_bytes * draft_share)), pool_slots=None)
        stages = (replace(stage, layers=range(len(draft.layers()))),)
        drafting = replace(placement, stages=stages, memory=own, experts=ExpertPlan())
        items["draft model"] += own.cache_bytes
    slots = experts.cache_slots(tiers.device_bytes.get("cpu", 0))
    return Plan(hardware, placement, (Budget("cpu", available, items),), slots, drafting, tuple(notices))


def disk_notice(held: int, experts: ExpertSizes) -> str:
    return (
        f"RAM holds only {human(held)} of the {human(experts.total_bytes)} of experts, so the others are read from "
        "disk as they are needed, which is slower; --expert-memory sets the amount"
    )


def _dtype(config: Config) -> Dtype:
    return "float32" if config.dtype == "auto" or config.backend != "torch" else config.dtype


def _sizes(config: Config, program: Program) -> tuple[CacheLayout, int, int]:
    """The cache's layout, the weights, and the activations' peak."""
    weights = program.weight_bytes().total()
    if config.backend != "torch":
        return CacheMap(program, config.kv_cache_dtype).layout, weights, activation_bytes(program, config.step_tokens)
    from stoker.planning.footprint import Footprint

    model = Footprint(program, config.kv_cache_dtype)
    return (
        model.layout,
        weights,
        model.activations(None, "torch", config.step_tokens, config.sequences, _dtype(config)),
    )


def _stored_expert_bytes(program: Program) -> int:
    weights = {each.weight for op in expert_ops(program.body) for each in op.projections}  # an up may be a gate too
    return sum(weight.nbytes for weight in weights)


def _tiers(config: Config, experts: ExpertSizes) -> ExpertPlan:
    strategy = config.moe_strategy
    if config.backend != "torch" or strategy == "auto" or strategy == "resident" or not experts.counts:
        return ExpertPlan()
    slots = max(experts.least_device_bytes, int(experts.total_bytes * _SHARE_IN_SLOTS))
    pinned = experts.total_bytes if config.pinned_memory is None else config.pinned_memory
    return ExpertPlan(strategy, False, {"cpu": experts.staging_bytes if strategy == "cpu" else slots}, pinned)
