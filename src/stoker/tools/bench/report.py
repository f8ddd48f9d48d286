"""The results file that `bench speed` and `bench load` write, and `bench compare` reads."""

import math
import os
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from stoker.errors import ConfigError
from stoker.system.processors import processor_name
from stoker.system.resources import usable_cores
from stoker.system.textfile import read_text, write_text

VERSION = 1
Facts = dict[str, str | int | float | bool | None]
_STANDARD_ERRORS = 3
Verdict = Literal["regression", "improvement", "within noise", "not compared"]


class Metric(msgspec.Struct):
    """One value for each round."""

    unit: str
    better: Literal["higher", "lower"]
    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


class Case(msgspec.Struct):
    """`metrics` are compared between reports; `details` only inform. Failed requests are counted by their cause."""

    name: str
    metrics: dict[str, Metric]
    details: dict[str, float] = {}
    failures: dict[str, int] = {}
    profile: dict[str, float] = {}

    @property
    def failed(self) -> int:
        return sum(self.failures.values())


class Report(msgspec.Struct, kw_only=True):
    """Reports are comparable if they agree in `kind`, `machine` and `workload`. `subject` is what was measured."""

    version: int = VERSION
    kind: Literal["speed", "load"]
    machine: Facts
    workload: Facts
    subject: Facts
    limits: dict[str, float] = {}
    cases: list[Case]

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


class _Header(msgspec.Struct):
    version: int


def read_report(path: Path) -> Report:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Header).version) != VERSION:
            raise ConfigError(f"{path} has format version {version}, and this stoker reads version {VERSION}")
        report = msgspec.json.decode(text, type=Report)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is not a report of `stoker bench speed` or `stoker bench load`: {error}") from None
    for case in report.cases:
        for name, metric in case.metrics.items():
            if not metric.rounds or min(metric.rounds) <= 0:
                raise ConfigError(f"{path}: {case.name}: the rounds of {name} must be positive numbers")
    return report


def check_writable(path: Path | None) -> None:
    """Before the measuring starts, so that a mistyped path does not cost its results."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ConfigError(f"cannot write {path}: it must be a file in a folder that exists and may be written to")


def save_report(report: Report, path: Path) -> None:
    write_text(path, report.to_json() + "\n")


def this_machine() -> Facts:
    return {"processor": processor_name(), "architecture": platform.machine(), "cores": usable_cores()}


@dataclass(frozen=True)
class Change:
    """`noise` is the most relative change, in the same direction, that the spread between rounds could explain."""

    case: str
    metric: str
    before: float
    after: float
    verdict: Verdict
    noise: float | None = None


def mismatches(before: Report, after: Report) -> list[str]:
    """The reasons why two reports do not measure the same thing."""
    if before.kind != after.kind:
        return [f"one is from `bench {before.kind}` and the other from `bench {after.kind}`"]
    found = [f"different machines: {each}" for each in differences(before.machine, after.machine)]
    found += [f"different workloads: {each}" for each in differences(before.workload, after.workload)]
    names = {case.name for case in before.cases} ^ {case.name for case in after.cases}
    return found + [f"different workloads: only one has the case '{name}'" for name in sorted(names)]


def differences(before: Facts, after: Facts) -> list[str]:
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{key} was {before.get(key)!r} and is {after.get(key)!r}" for key in changed]


def compare(before: Report, after: Report, threshold: float) -> list[Change]:
    later = {case.name: case for case in after.cases}
    return [each for case in before.cases if case.name in later for each in _changes(case, later[case.name], threshold)]


def _changes(before: Case, after: Case, threshold: float) -> list[Change]:
    # A server that drops requests has more time for the others, so its times would flatter it.
    if before.failed or after.failed:
        verdict: Verdict = "regression" if after.failed else "not compared"
        return [Change(before.name, "failed requests", before.failed, after.failed, verdict)]
    shared = [name for name in before.metrics if name in after.metrics]
    return [_change(before.name, name, before.metrics[name], after.metrics[name], threshold) for name in shared]


def _change(case: str, name: str, before: Metric, after: Metric, threshold: float) -> Change:
    """In logarithms, so that half the rate and twice the time weigh the same."""
    noise = _STANDARD_ERRORS * math.sqrt(_squared_error(before) + _squared_error(after))
    gain = math.log(after.median / before.median) * (1 if before.better == "higher" else -1)
    verdict: Verdict = "within noise"
    if abs(gain) > max(noise, math.log1p(threshold)):
        verdict = "improvement" if gain > 0 else "regression"
    return Change(
        case,
        f"{name} ({before.unit})",
        before.median,
        after.median,
        verdict,
        math.expm1(math.copysign(noise, after.median - before.median)),
    )


def _squared_error(metric: Metric) -> float:
    """From the median deviation, scaled to a normal distribution's, so that one stalled round hides no regression."""
    deviation = 1.4826 * statistics.median(abs(math.log(value / metric.median)) for value in metric.rounds)
    return math.pi / 2 * deviation**2 / len(metric.rounds)
