"""Planning around memory that is set aside for a vision tower, which loads later."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from stoker.errors import ConfigError
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import human
from stoker.planning.plan import Plan

_ITEM = "vision"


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
