"""Reading a plan. Paths in it are relative to its folder."""

import dataclasses
import itertools
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from stoker.config import Config, resolve, settings_of
from stoker.config.schema import About
from stoker.config.sources import closest
from stoker.decisions.evaluation.decider import CONCURRENCY
from stoker.decisions.evaluation.report.figures import figure
from stoker.decisions.labelled_table import Columns
from stoker.decisions.metrics import BINS
from stoker.errors import ConfigError
from stoker.system.textfile import Json, read_text
from stoker.tune.settings import ChainSettings, TuneSettings

T = TypeVar("T")
Table = dict[str, Any]
SET_BY_STAGES = ("model", "revision", "lora", "decisions")
_PLAIN = ("accuracy", "accuracy_gain", "nll", "brier", "ece", "capability", "intelligence", "calibration")
THINKING = ("escalated", "direct_accuracy", "agreement", "disagreement_auroc")
SHARES = ("accuracy", "accuracy_gain", "ece", *THINKING)
PATHS = {
    **{name: name for name in (*_PLAIN, "decisions_per_second")},
    **{name: f"thinking.{name}" for name in THINKING},
    **{f"latency_{name}_ms": f"latency_ms.{name}" for name in ("p50", "p90", "p99")},
}
# So that 0.7 - 0.4 is a gain of at least 0.3.
_ROUNDING = 1e-9
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Top:
    version: Annotated[int, About("The plan's format.", least=1)] = 1
    models: Annotated[tuple[str, ...], About("The candidate bases.")]
    output: Annotated[str | None, About("The folder for all that is made.")] = None
    choose_by: Annotated[Literal["accuracy", "nll"], About("The dev figure that decides; the other breaks ties.")] = (
        "accuracy"
    )


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Annotated[str, About("Labelled lines to learn from.")]
    dev: Annotated[str | None, About("Labelled lines for every choice, and for calibration.")] = None
    test: Annotated[str, About("Labelled lines for the final figures.")]
    column: Annotated[tuple[str, ...], About("A table's columns of texts.")] = ()
    label_column: Annotated[tuple[str, ...], About("A table's columns of labels.")] = ()
    questions: Annotated[str | None, About("A JSON file of what to ask of each row.")] = None


@dataclass(frozen=True, kw_only=True)
class Probe:
    limit: Annotated[int | None, About("Use a sample of this many dev lines.", least=1)] = None


@dataclass(frozen=True, kw_only=True)
class Smoke:
    steps: Annotated[int, About("Steps of the trial run; 0 leaves it out.", least=0)] = 2


@dataclass(frozen=True, kw_only=True)
class Merge:
    dtype: Annotated[Literal["auto", "f32", "bf16", "f16"], About("The merged weights' type.")] = "auto"


@dataclass(frozen=True, kw_only=True)
class Calibrate:
    thinking: Annotated[Literal["never", "always", "auto"], About("When to reason first.")] = "never"
    thinking_budget: Annotated[int | None, About("The most tokens in a chain.", least=1)] = None
    thinking_votes: Annotated[int | None, About("Chains for each question.", least=1, most=64)] = None
    max_escalated: Annotated[float, About("The most questions that auto may think about.", least=0, most=1)] = 1.0
    orders: Annotated[int | None, About("Orders of a choice's options to average.", least=1, most=64)] = None
    target_accuracy: Annotated[float | None, About("That of the answers not marked for review.")] = None

    def __post_init__(self) -> None:
        if self.target_accuracy is not None and not 0 < self.target_accuracy < 1:
            raise ConfigError("target_accuracy must be over 0 and under 1, so write 98% as 0.98")


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    bins: Annotated[int, About("The bins of ECE.", least=1, most=1000)] = BINS
    shuffle_options: Annotated[bool, About("Give each choice's options in a random order.")] = False
    concurrency: Annotated[int, About("Requests in flight.", least=1, most=1024)] = CONCURRENCY


@dataclass(frozen=True, kw_only=True)
class Bounds:
    at_least: Annotated[float | None, About("The least that meets the target.")] = None
    at_most: Annotated[float | None, About("The most that meets the target.")] = None


_TABLES: dict[str, type] = {
    "data": Data,
    "probe": Probe,
    "smoke": Smoke,
    "train": TuneSettings,
    "chains": ChainSettings,
    "merge": Merge,
    "calibrate": Calibrate,
    "evaluate": Evaluate,
    "engine": Config,
}
TABLE_NAMES = (*_TABLES, "encoder", "sweep", "targets")


def build(kind: type[T], given: object) -> T:
    values = parsed(kind, given)
    for setting in settings_of(kind):
        if setting.default is dataclasses.MISSING and setting.name not in values:
            raise ConfigError(f"{setting.name} is required")
    return kind(**values)


def parsed(kind: type, given: object) -> Table:
    settings = {setting.name: setting for setting in settings_of(kind)}
    return {key: settings[key].parse(value) for key, value in spelt_right(given, settings).items()}


def spelt_right(given: object, known: Collection[str]) -> Table:
    """Keys may be spelt as flags are."""
    if not isinstance(given, dict):
        raise ConfigError("must be a table")
    table = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if name not in known:
            raise ConfigError(f"unknown key {key!r}; {_hint(name, known)}")
        if name in table:
            raise ConfigError(f"{name} is set twice")
        table[name] = value
    return table


def _hint(name: str, known: Collection[str]) -> str:
    initials = {"".join(word[0] for word in each.split("_")): each for each in known if "_" in each}
    if meant := closest(name, known) or initials.get(name):
        return f"did you mean {meant!r}?"
    homes = {f"in [{table}]": kind for table, kind in _TABLES.items()} | {"above the first table": Top}
    for home, kind in homes.items():
        if name in names(kind) and name not in SET_BY_STAGES:
            return f"it belongs {home}"
    if len(holding := [each for each in known if name in each.split("_") or each.startswith(name)]) == 1:
        return f"did you mean {holding[0]!r}?"
    return f"there are {', '.join(known)}"


def names(kind: type) -> list[str]:
    return [setting.name for setting in settings_of(kind)]


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place} {error}") from None


def check_targets(targets: Mapping[str, Bounds], base: Json | None, tuned: Json) -> list[Json]:
    """A figure that could not be measured misses its target."""
    figures = tuned | {"accuracy_gain": tuned["accuracy"] - base["accuracy"] if base else None}
    checked = []
    for name, bounds in targets.items():
        value, least, most = figure(figures, PATHS[name]), bounds.at_least, bounds.at_most
        met = value is not None and (least is None or value >= least - _ROUNDING)
        met = met and (most is None or value <= most + _ROUNDING)
        wanted = [f"{words} {each:g}" for words, each in (("at least", least), ("at most", most)) if each is not None]
        checked.append({"name": name, "wanted": " and ".join(wanted), "value": value, "met": met})
    return checked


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
class ExperimentPlan:
    """`models` has each candidate's settings, under its name as the plan spells it."""

    path: Path
    output: Path
    models: Mapping[str, Config]
    choose_by: str
    data: Mapping[str, Path]
    columns: Columns
    probe: Probe
    chains: ChainSettings | None
    smoke: Smoke
    sweep: list[SweepPoint]
    train: TuneSettings
    encoder: TuneSettings
    merge: Merge
    calibrate: Calibrate
    evaluate: Evaluate
    targets: Mapping[str, Bounds]


def read_plan(path: Path, output: Path | None = None) -> ExperimentPlan:
    text = read_text(path)
    with within(f"{path}:"):
        try:
            given = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"not valid TOML: {error}") from None
        if type(version := given.get("version")) is int and version > VERSION:
            raise ConfigError(f"it has version {version}, and this stoker reads {VERSION}; upgrade stoker")
        plan = _plan(path, output, spelt_right(given, [*names(Top), *TABLE_NAMES]))
        _check_together(plan)
        return plan


def _plan(path: Path, output: Path | None, given: Table) -> ExperimentPlan:
    def beside(name: str) -> Path:
        return (path.expanduser().parent / Path(name).expanduser()).resolve()

    def table(name: str, kind: type[T]) -> T:
        with within(f"[{name}]"):
            return build(kind, given.get(name, {}))

    top = build(Top, {key: value for key, value in given.items() if key not in TABLE_NAMES})
    with within("[engine]"):
        engine = spelt_right(given.get("engine", {}), [each for each in names(Config) if each not in SET_BY_STAGES])
        if isinstance(template := engine.get("chat_template"), str):
            engine["chat_template"] = beside(template)
        models = {
            name: resolve(Config, engine | {"model": beside(name) if beside(name).exists() else name})
            for name in top.models
        }
    train, data = table("train", TuneSettings), table("data", Data)
    with within("[sweep]"):
        sweep = _sweep(given["sweep"], train) if "sweep" in given else []
    with within("[targets]"):
        bounds = {name: _bounds(name, each) for name, each in spelt_right(given.get("targets", {}), PATHS).items()}
    return ExperimentPlan(
        path,
        output.expanduser().resolve() if output else beside(top.output or f"{path.stem}.run"),
        models,
        top.choose_by,
        {name: beside(file) for name in ("train", "dev", "test") if (file := getattr(data, name))},
        Columns(data.column, data.label_column, beside(data.questions) if data.questions else None),
        table("probe", Probe),
        table("chains", ChainSettings) if "chains" in given else None,
        table("smoke", Smoke),
        sweep,
        train,
        table("encoder", TuneSettings),
        table("merge", Merge),
        table("calibrate", Calibrate),
        table("evaluate", Evaluate),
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


def _bounds(name: str, given: object) -> Bounds:
    if not isinstance(given, dict) or not given:
        raise ConfigError(f"{name} needs a bound, such as {name} = {{ at_least = 0.9 }} or {{ at_most = 0.1 }}")
    with within(f"{name}:"):
        bounds = build(Bounds, given)
        if name in SHARES and any(abs(each) > 1 for each in given.values()):
            raise ConfigError("it is a share, so write 93% as 0.93")
        if bounds.at_least is not None and bounds.at_most is not None and bounds.at_least > bounds.at_most:
            raise ConfigError("at_least is over at_most")
    return bounds


def _check_together(plan: ExperimentPlan) -> None:
    objectives = {plan.train.objective, *(each.short.objective for each in plan.sweep)}
    if not plan.models:
        raise ConfigError("models must name at least one base")
    if "chat" in objectives:
        raise ConfigError("an experiment measures decisions, so the objective cannot be chat; use `stoker tune`")
    if plan.calibrate.thinking != "never" and "pointer" in objectives:
        raise ConfigError("a pointer head cannot think; change the objective, or thinking in [calibrate]")
    if plan.calibrate.thinking == "never" and (unmeasured := plan.targets.keys() & THINKING):
        raise ConfigError(f'the target {min(unmeasured)} needs thinking = "always" or "auto" in [calibrate]')
    for source in (plan.path, *plan.data.values(), *(Path(each.model) for each in plan.models.values())):
        if source.exists() and source.resolve().is_relative_to(plan.output):
            raise ConfigError(f"{source} is inside the output {plan.output}, whose files a run replaces")
