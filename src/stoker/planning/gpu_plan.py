"""The plan for a model on GPUs, with the CPU and RAM for what they cannot hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.cpu_plan import disk_notice
from stoker.planning.devices import map_layers
from stoker.planning.experts import ExpertSizes
from stoker.planning.footprint import Footprint
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.ledger import EXPERT_SLOTS, HOST_EXPERTS, WHOLE, Demand, MemoryLedger, Runs
from stoker.planning.memory_plan import SHORTEST_CONTEXT, MemoryPlan
from stoker.planning.plan import Budget, Dtype, ExpertPlan, Placement, Plan, Stage, Strategy

# A context that was not set: worth another GPU, worth moving weights off the GPUs, and the least.
_ROOMY, _TIGHT, _CRAMPED = 32768, 8192, 2048
_STEP_TOKENS = (1024, 2048, 4096, 8192)
_SEQUENCES = (8, 16, 32, 64, 128, 256)
_SNAPSHOTS = (4, 8, 16, 32, 64)
_LEAST_STEP_TOKENS, _LEAST_SEQUENCES, _LEAST_SNAPSHOTS = 512, 4, 2
_MOST_CACHE_TOKENS = 1 << 26
_RELAXED: dict[str, Any] = {
    "max_num_seqs": None,
    "max_num_batched_tokens": None,
    "kv_reserve_tokens": None,
    "gpu_memory_utilization": None,
    "expert_memory": None,
    "device_map": None,
    "moe_strategy": "auto",
}


@dataclass(frozen=True)
class Arrangement:
    """Without `fixed` layers, they are shared out anew among `gpus` as the demand changes."""

    ledger: MemoryLedger
    demand: Demand
    gpus: tuple[Gpu, ...]
    fixed: Runs | None = None

    @property
    def runs(self) -> Runs:
        return self.fixed or self.ledger.assign(self.demand, self.gpus, spill=False)

    @property
    def budgets(self) -> list[Budget]:
        return self.ledger.budgets(self.demand, self.runs)

    @property
    def fits(self) -> bool:
        cap = self.ledger.config.kv_cache_memory
        return all(each.slack >= 0 for each in self.budgets) and not (
            cap and self.ledger.cache_bytes(self.demand) > cap
        )

    def slack(self) -> int:
        used = {each.device: each.slack for each in self.budgets}
        return sum(used.get(gpu.device, gpu.free) for gpu in self.gpus)

    def asking(self, **changes: int) -> "Arrangement":
        return replace(self, demand=replace(self.demand, **changes))  # type: ignore[arg-type]


def candidates(ledger: MemoryLedger) -> Iterator[Arrangement]:
    """Each asks for as little as it can. The last is the smallest on the GPUs."""
    config, model, gpus = ledger.config, ledger.model, ledger.hardware.gpus
    roomy, tight, cramped = _least_demands(ledger)
    mixture, alone = bool(model.experts(model.layers).counts), config.tensor_parallel_size == 1
    asked = config.moe_strategy if mixture else "resident"
    elsewhere = alone and not any(gpu.unified for gpu in gpus)  # whether RAM is other memory, and may be used
    tiers: list[Strategy] = [] if asked in ("auto", "resident") else [asked]
    if asked == "auto" and elsewhere:
        tiers = ["offload", "cpu"]
    fixed = map_layers(config.device_map, len(model.layers)) if config.device_map else None
    on_host = elsewhere and not model.tied and (not fixed or next(iter(fixed)) != "cpu")

    if asked in ("auto", "resident"):
        largest = sorted(gpus, key=lambda gpu: -gpu.free)
        for count in range(len(gpus) if fixed else 1, len(gpus) + 1):
            yield Arrangement(ledger, roomy, tuple(gpu for gpu in gpus if gpu in largest[:count]), fixed)
        last_resort = not tiers and (fixed or not elsewhere)
        for demand in (roomy, tight, cramped) if last_resort else (roomy, tight):
            yield Arrangement(ledger, replace(demand, embed_on_host=on_host), gpus, fixed)
    for strategy, demand in product(tiers, (roomy, tight, cramped)):
        yield Arrangement(ledger, replace(demand, strategy=strategy, embed_on_host=on_host), gpus, fixed)
    if elsewhere and not fixed:
        for demand in (tight, cramped):
            demand = replace(demand, strategy=tiers[-1] if tiers else "resident")
            yield Arrangement(ledger, demand, gpus, ledger.assign(demand, gpus, spill=True))


def _least_demands(ledger: MemoryLedger) -> list[Demand]:
    config = ledger.config
    snapshots = min(_LEAST_SNAPSHOTS, config.prefix_cache_n or _LEAST_SNAPSHOTS) if config.reuses_prefixes else 0
    step_tokens = config.max_num_batched_tokens or max(_LEAST_STEP_TOKENS, config.max_num_seqs or 0)
    sequences = config.max_num_seqs or min(_LEAST_SEQUENCES, step_tokens)

    def least(context: int) -> Demand:
        return Demand(context, max(context, config.kv_reserve_tokens or 0), step_tokens, sequences, snapshots)

    longest = ledger.model.context
    if cap := config.kv_cache_memory:
        longest = bisect_right(range(1, longest + 1), cap, key=lambda tokens: ledger.cache_bytes(least(tokens)))
        if longest < (wanted := config.max_model_len or min(ledger.model.context, SHORTEST_CONTEXT)):
            raise ConfigError(
                f"a context of {wanted} tokens needs {human(ledger.cache_bytes(least(wanted)))} of cache, "
                f"and kv_cache_memory's {human(cap)} holds {longest}"
            )
    return [least(config.max_model_len or min(longest, tokens)) for tokens in (_ROOMY, _TIGHT, _CRAMPED)]


def grow(chosen: Arrangement) -> Arrangement:
    """Bounded shares of what is left go to the step and to recurrent state, and the rest to experts, or the cache."""
    config, slotted = chosen.ledger.config, chosen.demand.strategy in ("offload", "hybrid")
    if not config.max_num_batched_tokens and "cpu" not in chosen.runs:
        chosen = _spend(chosen, "step_tokens", _STEP_TOKENS, 1 / 4)
    if not config.max_num_seqs:
        most = min(chosen.demand.step_tokens, _SEQUENCES[-1] if chosen.demand.strategy == "resident" else 16)
        chosen = _spend(chosen, "sequences", (n for n in _SEQUENCES if n <= most), 1 / 16 if slotted else 1 / 3)
    if config.reuses_prefixes and chosen.ledger.model.layout.state_bytes:
        most = config.prefix_cache_n or _SNAPSHOTS[-1]
        chosen = _spend(chosen, "snapshots", (min(n, most) for n in _SNAPSHOTS), 1 / 8)
    if config.kv_cache_memory:
        chosen = _grow_cache(chosen)
    if slotted:
        share = bisect_left(range(1, WHOLE + 1), True, key=lambda share: not chosen.asking(expert_share=share).fits)
        chosen = chosen.asking(expert_share=share)
    if not slotted or chosen.demand.expert_share == WHOLE:
        chosen = _grow_cache(chosen)
    return replace(chosen, fixed=chosen.runs)


def _spend(chosen: Arrangement, field: str, options: Iterable[int], share: float) -> Arrangement:
    keep = chosen.slack() * (1 - share)
    for option in options:
        if option > getattr(chosen.demand, field):
            larger = chosen.asking(**{field: option})
            if not larger.fits or larger.slack() < keep:
                break
            chosen = larger
    return chosen


def _grow_cache(chosen: Arrangement) -> Arrangement:
    ledger = chosen.ledger
    longest = ledger.config.max_model_len or ledger.model.context

    def holding(tokens: int) -> Arrangement:
        return chosen.asking(cache_tokens=tokens, context=min(tokens, longest))

    # Beyond a whole context for every sequence, and a few for idle prefixes, pages would never be used.
    most, page = min(_MOST_CACHE_TOKENS, (chosen.demand.sequences + 3) * longest), ledger.model.layout.page_tokens
    options = range(chosen.demand.cache_tokens // page * page + page, most + page, page)
    count = bisect_left(options, True, key=lambda tokens: not holding(tokens).fits)
    return holding(options[count - 1]) if count else chosen


def refusal(ledger: MemoryLedger) -> ConfigError:
    budgets = min((each.budgets for each in candidates(ledger)), key=lambda all: sum(max(0, -b.slack) for b in all))
    worst = min(budgets, key=lambda budget: budget.slack)
    largest = sorted(worst.items.items(), key=lambda item: -item[1])[:3]
    return ConfigError(
        f"{ledger.config.model} does not fit: {'RAM' if worst.device == 'cpu' else worst.device} is "
        f"{human(-worst.slack)} short, with {human(worst.free)} free and a margin of {human(worst.margin)} "
        f"({', '.join(f'{name} {human(size)}' for name, size in largest)}). It would fit {' or '.join(_cures(ledger))}"
    )


def _cures(ledger: MemoryLedger) -> list[str]:
    config = ledger.config

    def fits(**changes: Any) -> bool:
        return any(each.fits for each in candidates(replace(ledger, config=replace(config, **changes))))

    def fails_with(tokens: int) -> bool:
        return not fits(max_model_len=tokens, kv_reserve_tokens=None)

    cures = []
    contexts = range(SHORTEST_CONTEXT, config.max_model_len or min(ledger.model.context, 2048), SHORTEST_CONTEXT)
    if count := bisect_left(contexts, True, key=fails_with):
        reserve = " and no --kv-reserve-tokens" if config.kv_reserve_tokens else ""
        cures.append(f"with --max-model-len {contexts[count - 1]}{reserve}")
    for name, default in _RELAXED.items():
        if getattr(config, name) != default and fits(**{name: default}):
            cures.append(f"without --{name.replace('_', '-')}")
    return cures or ["with weights that much smaller: use a quantised file or --quant"]


def plan_gpus(config: Config, program: Program, hardware: Hardware, draft: Program | None) -> Plan:
    model = Footprint(program, config.kv_cache_dtype)
    drafter = Footprint(draft, config.kv_cache_dtype) if draft else None
    ledger = MemoryLedger(config, hardware, model, drafter, _dtype(config, hardware))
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
    return Plan(ledger.hardware, placement, (*budgets, host), slots, draft, tuple(notices))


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
