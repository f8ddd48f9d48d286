"""The results file that `bench speed` and `bench load` write, and `bench compare` reads."""

import os
import platform
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from stoker.errors import ConfigError
from stoker.system.resources import usable_cores
from stoker.system.textfile import read_text, write_text

VERSION = 1

Facts = dict[str, str | int | float | bool | None]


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
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return {"processor": processor, "architecture": platform.machine(), "cores": usable_cores()}
