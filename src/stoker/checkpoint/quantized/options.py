"""A quantization_config, checked as it is read."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from stoker.errors import ModelError

T = TypeVar("T")


class Options:
    """An option that is absent or null takes its default."""

    def __init__(self, values: object, name: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{name} must be an object, not {values!r:.80}")
        self._values: Mapping[str, Any] = values

    def get(self, name: str, default: object = None) -> Any:
        return default if self._values.get(name) is None else self._values[name]

    def choice(self, name: str, supported: Sequence[T], default: T | None = None) -> T:
        value = self.get(name, default)
        for option in supported:
            if str(option).lower() == str(value).lower():
                return option
        raise unsupported(name, value, ", ".join(map(str, supported)))

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                raise unsupported(name, self.get(name), "none")

    def section(self, name: str) -> "Options":
        return Options(self.get(name, {}), name)

    def sections(self, name: str) -> list["Options"]:
        section = self.section(name)
        return [section.section(key) for key in section._values]

    def group_size(self) -> int:
        """-1 means a whole row."""
        size = self.get("group_size", 128)
        if type(size) is not int or not (size == -1 or (0 < size < 2**31 and size % 32 == 0)):
            raise unsupported("group_size", size, "multiples of 32, and -1")
        return size

    def block(self, name: str) -> tuple[int, int]:
        match value := self.get(name, [128, 128]):
            case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31 and columns % 128 == 0:
                return rows, columns
        raise unsupported(name, value, "[any rows, a multiple of 128 columns]")


def unsupported(name: str, value: object, supported: str) -> ModelError:
    return ModelError(f"the quantisation's {name} {value!r:.80} is not supported; supported: {supported}")
