"""A model's config.json, checked as it is read."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from stoker.errors import ModelError

T = TypeVar("T")

_LARGEST_INTEGER = 1 << 30


class Settings:
    """A setting that is absent or null takes `default`, and is required if there is none."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def with_defaults(self, **defaults: Any) -> "Settings":
        """For a family whose config may leave out what equals its class's defaults."""
        return Settings({**defaults, **self.values})

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or not least <= value <= _LARGEST_INTEGER:
            raise _invalid(name, value, f"a whole number from {least} to {_LARGEST_INTEGER}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e30 or math.isnan(value):
            raise _invalid(name, value, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise _invalid(name, value, "true or false")
        return value

    def choice(self, name: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self._get(name, default)
        if not isinstance(value, str) or value not in options:
            raise ModelError(f"the {name} {value!r:.80} is not supported; stoker runs {', '.join(sorted(options))}")
        return options[value]

    def items(self, name: str, count: int, default: list[Any] | None = None) -> list["Settings"]:
        """A list of `count`, each item as a setting of the same name."""
        value = self._get(name, default)
        if not isinstance(value, list) or len(value) != count:
            raise _invalid(name, value, f"a list of {count}")
        return [Settings({name: item}) for item in value]

    def integers(self, name: str) -> list[int]:
        value = self._get(name, [])
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            raise _invalid(name, value, "a list of whole numbers")
        return value

    def require(self, **only: object) -> None:
        """Settings of which stoker runs one value."""
        for name, value in only.items():
            if name in self and self.values[name] != value:
                raise ModelError(f"the config sets {name} to {self.values[name]!r:.80}; only {value!r} is supported")

    def numbers(self, name: str, count: int, default: list[float] | None = None) -> list[float]:
        return [each.number(name) for each in self.items(name, count, default)]

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise ModelError(f"the config sets {name}, which is not supported")

    def section(self, name: str) -> "Settings":
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            raise _invalid(name, value, "an object")
        return Settings(value)

    def _get(self, name: str, default: object) -> Any:
        if name not in self and default is None:
            raise ModelError(f"the config has no {name}")
        return self.values[name] if name in self else default


def _invalid(name: str, value: object, wanted: str) -> ModelError:
    return ModelError(f"the config's {name} must be {wanted}, not {value!r:.80}")
