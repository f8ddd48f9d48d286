"""What speculation asks of a source of guesses."""

from collections.abc import Mapping
from typing import Protocol

from stoker.engine.choice import Choice


class Drafter(Protocol):
    def chances(self, choice: Choice, most: int) -> list[float]:
        """For each guess that it could make, the chance that it is right if those before it are."""

    def round_seconds(self, choices: list[Choice]) -> float:
        """What one more guess for all of them would take."""

    def draft(self, counts: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        """At most so many guesses for each."""

    def passed_over(self, choices: list[Choice], seconds: float) -> None:
        """A step of these went by without guesses."""

    def forget(self, choice: Choice) -> None: ...

    def flush_cache(self) -> None: ...


class Rate:
    """A share of hits, in which recent tries count for more."""

    __slots__ = ("_hits", "_tries")

    def __init__(self) -> None:
        self._hits = self._tries = 0.0

    def record(self, hit: bool) -> None:
        self._hits = 0.97 * self._hits + hit
        self._tries = 0.97 * self._tries + 1

    def given(self, prior: float) -> float:
        return (self._hits + 4 * prior) / (self._tries + 4)
