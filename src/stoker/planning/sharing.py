"""How one memory budget is shared among several models. With GPUs it is of their memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.cache import CacheMap
from stoker.graph.drafter import DrafterProgram
from stoker.planning.hardware import Hardware
from stoker.planning.plan import Allowance, ModelOutline, Plan
from stoker.planning.planner import plan_model, step_tokens_of, suited

# Room for a coding agent's prompt. A model gets this much even if others must leave to make way for it.
_PROMISED_CONTEXT = 32768
_SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class Share:
    """The most that a model takes of the budget, and its context. `elastic` of that is taken only as its cache fills.

    Each load is planned anew within the `allowance`, since which GPU is emptiest depends on what is loaded then.
    """

    total: int
    allowance: Allowance
    context: int
    generates: bool = True
    elastic: int = 0


def budget_of(asked: int | None, hardware: Hardware) -> int:
    free = _free(hardware)
    if asked and asked > free:
        raise ConfigError(f"memory_budget is more than the {human(free)} that is free")
    return asked or int(free * _SHARE_OF_FREE)


def share_out(models: Sequence[ModelOutline], hardware: Hardware, asked: int | None) -> list[Share]:
    """If the models that can have company all fit at once, their caches get equal parts of what is left over."""
    budget, several = budget_of(asked, hardware), len(models) > 1
    models = [suited(model) if several else model for model in models]
    least = [_in_company(model, hardware, budget) for model in models]
    company = [share.total for share in least if share]
    spare = max(0, budget - sum(company)) // max(1, len(company))
    shares = [
        (_in_company(model, hardware, budget, spare) or share) if share else _alone(model, hardware, asked)
        for model, share in zip(models, least, strict=True)
    ]
    return [replace(share, allowance=replace(share.allowance, several=several)) for share in shares]


def share_on_demand(model: ModelOutline, hardware: Hardware, asked: int | None) -> Share:
    """For a model whose company is not known. Its cache may outgrow its promised context only if it is elastic."""
    model = suited(model)
    [share] = share_out([model], hardware, asked)
    if not share.elastic:
        share = _in_company(model, hardware, budget_of(asked, hardware)) or share
    return replace(share, allowance=replace(share.allowance, several=True))


def cache_for(model: ModelOutline, context: int) -> int:
    """The bytes of cache that hold its context, which is at most `context` unless its settings ask for more."""
    config = model.config
    tokens = max(config.max_model_len or min(model.program.context, context), config.kv_reserve_tokens or 0)
    layout = CacheMap(model.program, config.kv_cache_dtype).layout
    if isinstance(model.draft, DrafterProgram):
        layout = model.draft.beside(layout, CacheMap(model.draft, config.kv_cache_dtype).layout)
    return layout.peak_bytes(tokens, step_tokens_of(model) or config.step_tokens)


def _in_company(model: ModelOutline, hardware: Hardware, budget: int, spare: int = 0) -> Share | None:
    """None if the budget cannot hold all of the model and the context that it is promised."""
    if model.draft and not isinstance(model.draft, DrafterProgram):  # its cache grows in step with the model's
        layouts = (CacheMap(each, model.config.kv_cache_dtype).layout for each in (model.program, model.draft))
        own, drafts = (each.peak_bytes(_PROMISED_CONTEXT, 1) for each in layouts)
        spare = spare * own // (own + drafts)
    allowance = Allowance(model.config.kv_cache_memory or cache_for(model, _PROMISED_CONTEXT) + spare or None)
    try:
        plan = plan_model(model, hardware, allowance)
    except ConfigError:
        return None
    total = _counted(plan)
    return _share(model, plan, total, allowance) if total <= budget and plan.whole else None


def _alone(model: ModelOutline, hardware: Hardware, asked: int | None) -> Share:
    """It has the machine, or the budget that was asked for, to itself."""
    allowance = Allowance()
    try:
        plan = plan_model(model, replace(hardware, ram=asked) if asked and not hardware.gpus else hardware)
        if asked and hardware.gpus:
            taken = sum(size for name, size in plan.reward.taken_apart.items() if name != "cpu") if plan.reward else 0
            if taken >= asked:
                raise ConfigError(f"the reward model needs {human(taken)}, which is all of the budget")
            allowance = Allowance(gpu_fraction=(asked - taken) / (_free(hardware) - taken))
            plan = plan_model(model, hardware, allowance)
        elif asked:
            allowance = Allowance(plan.placement.memory.cache_bytes or None, plan.placement.experts.host_bytes)
    except ConfigError as error:
        within = f", within a --memory-budget of {human(asked)}" if asked else ""
        raise ConfigError(f"{model.config.name}{within}: {error}") from None
    return _share(model, plan, budget_of(asked, hardware), replace(allowance, images=plan.images or not model.vision))


def _share(model: ModelOutline, plan: Plan, total: int, allowance: Allowance) -> Share:
    memory, grows = plan.placement.memory, plan.placement.native and not plan.hardware.gpus
    elastic = total - _counted(plan) + memory.cache_bytes
    # One that was planned for the whole machine may have most of its cache beyond the budget.
    grows = grows and 2 * elastic >= memory.cache_bytes
    return Share(total, allowance, memory.context, bool(model.program.head), elastic * grows)


def _counted(plan: Plan) -> int:
    return sum(size for device, size in plan.taken.items() if (device != "cpu") == bool(plan.hardware.gpus))


def _free(hardware: Hardware) -> int:
    return sum(gpu.free for gpu in hardware.gpus) or hardware.ram
