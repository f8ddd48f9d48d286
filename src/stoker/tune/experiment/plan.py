"""Reading a plan. Paths in it are relative to its folder."""

import dataclasses
import itertools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stoker.config import Config, resolve
from stoker.errors import ConfigError
from stoker.system.textfile import read_text
from stoker.tune.experiment import tables, targets
from stoker.tune.experiment.keys import SET_BY_STAGES, TABLE_NAMES, Table, build, names, parsed, spelt_right, within
from stoker.tune.settings import ChainSettings, TuneSettings

T = TypeVar("T")

VERSION = 1


@dataclass(frozen=True)
class SweepPoint:
    """One point of the sweep: the values that set it apart, and its settings in the sweep and in the full run."""

    values: Table
    short: TuneSettings
    full: TuneSettings

    @property
    def name(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.values.items())


@dataclass(frozen=True)
class Plan:
    """`models` has each candidate's settings, under its name as the plan spells it."""

    path: Path
    output: Path
    models: Mapping[str, Config]
    choose_by: str
    data: Mapping[str, Path]
    probe: tables.Probe
    chains: ChainSettings | None
    smoke: tables.Smoke
    sweep: list[SweepPoint]
    train: TuneSettings
    merge: tables.Merge
    calibrate: tables.Calibrate
    evaluate: tables.Evaluate
    targets: Mapping[str, tables.Bounds]


def read_plan(path: Path, output: Path | None = None) -> Plan:
    text = read_text(path)
    with within(f"{path}:"):
        try:
            given = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"not valid TOML: {error}") from None
        if type(version := given.get("version")) is int and version > VERSION:
            raise ConfigError(f"it has version {version}, and this stoker reads {VERSION}; upgrade stoker")
        plan = _plan(path, output, spelt_right(given, [*names(tables.Top), *TABLE_NAMES]))
        _check_together(plan)
        return plan


def _plan(path: Path, output: Path | None, given: Table) -> Plan:
    def beside(name: str) -> Path:
        return (path.expanduser().parent / Path(name).expanduser()).resolve()

    def table(name: str, kind: type[T]) -> T:
        with within(f"[{name}]"):
            return build(kind, given.get(name, {}))

    top = build(tables.Top, {key: value for key, value in given.items() if key not in TABLE_NAMES})
    with within("[engine]"):
        engine = spelt_right(given.get("engine", {}), [each for each in names(Config) if each not in SET_BY_STAGES])
        if isinstance(template := engine.get("chat_template"), str):
            engine["chat_template"] = beside(template)
        models = {
            name: resolve(Config, engine | {"model": beside(name) if beside(name).exists() else name})
            for name in top.models
        }
    train = table("train", TuneSettings)
    with within("[sweep]"):
        sweep = _sweep(given["sweep"], train) if "sweep" in given else []
    with within("[targets]"):
        bounds = {
            name: _bounds(name, each) for name, each in spelt_right(given.get("targets", {}), targets.PATHS).items()
        }
    return Plan(
        path,
        output.expanduser().resolve() if output else beside(top.output or f"{path.stem}.run"),
        models,
        top.choose_by,
        {name: beside(file) for name, file in vars(table("data", tables.Data)).items()},
        table("probe", tables.Probe),
        table("chains", ChainSettings) if "chains" in given else None,
        table("smoke", tables.Smoke),
        sweep,
        train,
        table("merge", tables.Merge),
        table("calibrate", tables.Calibrate),
        table("evaluate", tables.Evaluate),
        bounds,
    )


def _sweep(given: object, train: TuneSettings) -> list[SweepPoint]:
    """Lists are tried in every combination. Single values hold for the trials alone."""
    named = spelt_right(given, names(TuneSettings))
    lists = {key: value for key, value in named.items() if isinstance(value, list)}
    if not lists or not all(lists.values()):
        raise ConfigError("needs lists of values to try, such as learning_rate = [2e-4, 5e-4]")
    trials = []
    for combination in itertools.product(*lists.values()):
        point = dict(zip(lists, combination, strict=True))
        values = parsed(TuneSettings, point)
        trials.append(SweepPoint(values, changed(train, parsed(TuneSettings, named | point)), changed(train, values)))
    return list({each.name: each for each in trials}.values())


def changed(settings: TuneSettings, values: Table) -> TuneSettings:
    """A length in steps replaces one in epochs, and the other way round."""
    unset: Table = {"steps": None, "epochs": None} if values.keys() & {"steps", "epochs"} else {}
    return dataclasses.replace(settings, **unset | values)


def _bounds(name: str, given: object) -> tables.Bounds:
    if not isinstance(given, dict) or not given:
        raise ConfigError(f"{name} needs a bound, such as {name} = {{ at_least = 0.9 }} or {{ at_most = 0.1 }}")
    with within(f"{name}:"):
        bounds = build(tables.Bounds, given)
        if name in targets.SHARES and any(abs(each) > 1 for each in given.values()):
            raise ConfigError("it is a share, so write 93% as 0.93")
        if bounds.at_least is not None and bounds.at_most is not None and bounds.at_least > bounds.at_most:
            raise ConfigError("at_least is over at_most")
    return bounds


def _check_together(plan: Plan) -> None:
    objectives = {plan.train.objective, *(each.short.objective for each in plan.sweep)}
    if not plan.models:
        raise ConfigError("models must name at least one base")
    if "chat" in objectives:
        raise ConfigError("an experiment measures decisions, so the objective cannot be chat; use `stoker tune`")
    if plan.calibrate.thinking != "never" and "pointer" in objectives:
        raise ConfigError("a pointer head cannot think; change the objective, or thinking in [calibrate]")
    if plan.calibrate.thinking == "never" and (unmeasured := plan.targets.keys() & targets.THINKING):
        raise ConfigError(f'the target {min(unmeasured)} needs thinking = "always" or "auto" in [calibrate]')
    for source in (plan.path, *plan.data.values(), *(Path(each.model) for each in plan.models.values())):
        if source.exists() and source.resolve().is_relative_to(plan.output):
            raise ConfigError(f"{source} is inside the output {plan.output}, whose files a run replaces")
