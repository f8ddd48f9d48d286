"""Choosing an arrangement on GPUs: the first that fits of ever slower ones, grown into the memory that is left."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from stoker.errors import ConfigError
from stoker.planning.device_map import map_layers
from stoker.planning.hardware import Gpu
from stoker.planning.ledger import WHOLE, Demand, Ledger, Runs
from stoker.planning.memory_plan import SHORTEST_CONTEXT, human
from stoker.planning.plan import Budget, Strategy

# A context that was not set: worth another GPU, worth moving weights off the GPUs, and the least.
_ROOMY, _TIGHT, _CRAMPED = 32768, 8192, 2048
_STEP_TOKENS = (1024, 2048, 4096, 8192)
_SEQUENCES = (8, 16, 32, 64, 128, 256)
_SNAPSHOTS = (4, 8, 16, 32, 64)
_LEAST_STEP_TOKENS, _LEAST_SEQUENCES, _LEAST_SNAPSHOTS = 512, 4, 2
_MOST_CACHE_TOKENS = 1 << 26


@dataclass(frozen=True)
class Arrangement:
    """Without `fixed` layers, they are shared out anew among `gpus` as the demand changes."""

    ledger: Ledger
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


def candidates(ledger: Ledger) -> Iterator[Arrangement]:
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


def _least_demands(ledger: Ledger) -> list[Demand]:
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
