"""From a plan's TOML tables to settings, with a suggestion for each key that is misspelt or misplaced."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stoker.config import Config, settings_of
from stoker.config.sources import closest
from stoker.errors import ConfigError
from stoker.tune.experiment import tables
from stoker.tune.settings import ChainSettings, TuneSettings

T = TypeVar("T")
Table = dict[str, Any]

_TABLES: dict[str, type] = {
    "data": tables.Data,
    "probe": tables.Probe,
    "smoke": tables.Smoke,
    "train": TuneSettings,
    "chains": ChainSettings,
    "merge": tables.Merge,
    "calibrate": tables.Calibrate,
    "evaluate": tables.Evaluate,
    "engine": Config,
}
TABLE_NAMES = (*_TABLES, "sweep", "targets")
SET_BY_STAGES = ("model", "revision", "lora", "decisions")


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
    homes = {f"in [{table}]": kind for table, kind in _TABLES.items()} | {"above the first table": tables.Top}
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
