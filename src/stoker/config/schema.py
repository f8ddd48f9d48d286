"""Turns a settings class's annotations into parsers and checks."""

import dataclasses
import math
import os
import re
import types
import typing
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

from stoker.errors import ConfigError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SPAN = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list of text"}


def parse_size(text: str) -> int:
    """Bytes in "4096", "2GiB" or "2G" (powers of 1024), or "2GB" (powers of 1000)."""
    match = _SIZE.fullmatch(text.strip())
    if not match or ("." in text and not match[2]):
        raise ValueError(text)
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * base**power)


def parse_duration(text: str) -> float:
    """Seconds in "300", or in "5m" or "1h30m" as Go writes them. It may be negative."""
    if re.fullmatch(rf"[-+]?{_NUMBER}", text := text.strip()):
        return float(text)
    if not re.fullmatch(rf"[-+]?(?:{_SPAN.pattern}){{1,7}}", text):
        raise ValueError(text)
    seconds: float = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    return -seconds if text.startswith("-") else seconds


def format_size(size: int) -> str:
    """The shortest exact form."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % 2**power == 0:
            return f"{size >> power}{unit}"
    return str(size)


class Group(StrEnum):
    """The headings under which `--help` and the manual list settings, in order."""

    ACCESS = "Address and access"
    MODEL = "Model and adapters"
    NAMES = "Model names and several models"
    CACHE = "Context, batching and the KV cache"
    SAMPLING = "Sampling and speculative decoding"
    DEVICES = "Devices and GPUs"
    EXPERTS = "Expert offload"
    RANKS = "Tensor parallelism"
    IMAGES = "Images"
    REQUESTS = "Requests and logs"
    STORAGE = "Storage"
    DEPLOYMENTS = "Deployments"
    CHECKS = "Checks of a release"
    RATINGS = "Ratings"
    REPLICAS = "Replicas on Ray"


@dataclass(frozen=True)
class About:
    """A setting's help and bounds. A `size` is in bytes, and may be written as "2GiB". `pairs` are NAME=PATH,
    unless `metavar` says otherwise. A `duration` is in seconds, and may be written as "5m".

    `other_flags` and `synonyms`, of choices, are what other engines call the same things.
    """

    help: str
    group: Group | None = None
    least: int | None = None
    most: int | None = None
    size: bool = False
    other_flags: tuple[str, ...] = ()
    pairs: bool = False
    duration: bool = False
    metavar: str | None = None
    synonyms: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type
    choices: tuple[str, ...]
    default: Any
    secret: bool
    about: About

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"STOKER_{self.name.upper()}"

    @property
    def default_text(self) -> str:
        if self.kind is bool:
            return "on" if self.default else "off"
        return format_size(self.default) if self.about.size else str(self.default)

    def parse(self, value: object) -> object:
        """The checked value of text from a flag or variable, or of a TOML or Python value."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            try:
                value = self._from_text(value)
            except (KeyError, ValueError):
                raise self._refusal(value) from None
        elif isinstance(value, list):
            value = tuple(value)
        elif isinstance(value, dict) and self.about.pairs:
            value = tuple(f"{name}={path}" for name, path in value.items())
        if value == "":
            raise ConfigError(f"{self.name} must not be empty")
        self.check(value)
        return value

    def check(self, value: Any) -> None:
        if value is None and self.default is None:
            return
        accepted: tuple[type, ...] = (int, float) if self.kind is float else (self.kind,)
        if type(value) not in accepted or (self.about.duration and math.isnan(value)):
            raise self._refusal(value)
        if self.choices and value not in self.choices:
            raise self._refusal(value)
        if self.kind is tuple and not all(isinstance(item, str) and item for item in value):
            raise self._refusal(value)
        if value == "" != self.default:
            raise ConfigError(f"{self.name} must not be empty")
        if self.about.least is not None and value < self.about.least:
            raise ConfigError(f"{self.name} must be at least {self.about.least}, not {value}")
        if self.about.most is not None and value > self.about.most:
            raise ConfigError(f"{self.name} must be at most {self.about.most}, not {value}")

    def _from_text(self, text: str) -> object:
        if self.about.size:
            return parse_size(text)
        if self.about.duration:
            return parse_duration(text)
        if self.kind is bool:
            return _SWITCHES[text.strip().lower()]
        if self.kind is tuple:
            return tuple(item.strip() for item in text.split(",") if item.strip())
        if self.choices:
            choice = text.strip().lower()
            return dict(self.about.synonyms).get(choice, choice)
        return self.kind(text)

    def _refusal(self, value: object) -> ConfigError:
        expected = "a size such as 512MiB or 2GiB" if self.about.size else " or ".join(self.choices)
        expected = "a time such as 90s, 5m or 1h, or -1 for ever" if self.about.duration else expected
        given = "" if self.secret else f", not {value!r}"
        return ConfigError(f"{self.name} must be {expected or _KINDS[self.kind]}{given}")


def settings_of(config_class: type) -> tuple[Setting, ...]:
    fields = dataclasses.fields(config_class)
    return tuple(_setting(field) for field in fields if typing.get_origin(field.type) is Annotated)


def _setting(field: dataclasses.Field[Any]) -> Setting:
    annotation, about = typing.get_args(field.type)
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    origin = typing.get_origin(annotation)
    choices = typing.get_args(annotation) if origin is Literal else ()
    kind = str if choices else origin or annotation
    return Setting(field.name, kind, choices, field.default, secret=not field.repr, about=about)


def human(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{math.ceil(size / 2**10)} KiB"
