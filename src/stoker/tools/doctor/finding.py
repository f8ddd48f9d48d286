"""One line of the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"  # it works, but more slowly or with less than it could
    FAILED = "FAILED"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    status: Status = Status.OK
    cure: str | None = None
    figures: Mapping[str, float] = field(default_factory=dict)


def verdict(topic: str, what: str, error: float, tolerance: float) -> Finding:
    """An error that is NaN fails."""
    status = Status.OK if error <= tolerance else Status.FAILED
    return Finding(topic, f"{what}: error {error:.1e}, where {tolerance:.1e} is allowed", status)
