import dataclasses
import json
import logging
import re
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.options import with_settings
from stoker.config import Config
from stoker.config.schema import parse_size
from stoker.errors import ConfigError

if TYPE_CHECKING:
    from stoker.planning.hardware import Hardware
    from stoker.planning.plan import Budget

_JSON_VERSION = 1
_JSON_KEYS = ("placement", "budgets", "expert_slots", "draft", "notices")


@with_settings
def plan(
    config: Config,
    vram: Annotated[
        str | None, typer.Option(metavar="SIZE,...", help="Plan for GPUs with this much free each; 0 for none.")
    ] = None,
    ram: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for a machine with this much RAM.")] = None,
    capability: Annotated[
        str | None, typer.Option(metavar="N.N", help="The compute capability of the GPUs of --vram. Default: 8.0.")
    ] = None,
    wsl: Annotated[
        bool | None, typer.Option("--wsl/--no-wsl", help="Plan for WSL2, which needs a wider margin and pins less.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a model would go and how much memory it would take, from its config and headers alone."""
    from stoker.config.schema import human
    from stoker.llm.bundle import open_bundle
    from stoker.llm.report import describe_model, describe_plan
    from stoker.planning.planner import plan_model, warnings_of

    hardware = _hardware(config, vram, ram, capability, wsl)
    bundle = open_bundle(config, headers_only=True)
    result = plan_model(bundle.outline, hardware)
    for warning in warnings_of(config, result):
        logging.getLogger("stoker").warning("%s", warning)
    if as_json:
        fields = {key: value for key, value in dataclasses.asdict(result).items() if key in _JSON_KEYS}
        budgets = [dataclasses.asdict(each) | {"spare": each.spare} for each in result.budgets]
        whole = {"version": _JSON_VERSION, "model": config.model} | fields | {"budgets": budgets}
        print(json.dumps(whole, default=lambda layers: {"start": layers.start, "stop": layers.stop}))
        return
    for label, text in (("Model", describe_model(bundle)), *describe_plan(bundle, result)):
        print(f"{label:<9}{text}")
    if result.reward:
        size = human(result.reward.taken_apart.total())
        print(f"{'Reward':<9}{config.reward_model} takes {size}, which is not counted as free")
    for budget in result.budgets:
        _print_budget(budget)


def _hardware(
    config: Config, vram: str | None, ram: str | None, capability: str | None, wsl: bool | None
) -> "Hardware":
    from stoker.planning.devices import find_hardware, select_gpus
    from stoker.planning.hardware import Gpu, probe_host

    if capability and not (vram and re.fullmatch(r"[0-9]{1,2}\.[0-9]", capability)):
        raise ConfigError("--capability goes with --vram, and is a version such as 7.0 or 8.9")
    if vram is None:
        machine = find_hardware(config)
    else:
        major, minor = map(int, (capability or "8.0").split("."))
        sizes = [size for text in vram.split(",") if (size := _size("--vram", text))]
        gpus = tuple(Gpu(f"cuda:{index}", size, size, capability=(major, minor)) for index, size in enumerate(sizes))
        machine = select_gpus(config, dataclasses.replace(probe_host(), gpus=gpus))
    if ram is not None:
        machine = dataclasses.replace(machine, ram=_size("--ram", ram), total_ram=_size("--ram", ram))
    return machine if wsl is None else dataclasses.replace(machine, wsl=wsl)


def _size(flag: str, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError:
        size = None
    if size is None or 0 < size < 1 << 20:
        raise ConfigError(f"{flag} must be a size such as 8GiB, not {text!r}")
    return size


def _print_budget(budget: "Budget") -> None:
    print(f"\n{'RAM' if budget.device == 'cpu' else budget.device:<26}{budget.free / 2**30:>8.2f} GiB free")
    for name, size in (*budget.items.items(), ("to spare", budget.spare)):
        if size:
            print(f"  {name:<24}{size / 2**30:>8.2f}")
