"""What speculation asks of a source of guesses, and what checking them costs."""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

from stoker.engine.task import ChoiceState

# A first estimate of one more token for each sequence, as a share of a plain step. It is low, so that it gets tried.
_PRIOR = 0.15
_PLAIN_SAMPLES = 3
_STALE_STEPS = 64
_FORGETTING_STEPS = 256


class Drafter(Protocol):
    def chances(self, choice: ChoiceState, most: int) -> list[float]:
        """For each guess that it could make, the chance that it is right if those before it are."""

    def round_seconds(self, choices: list[ChoiceState]) -> float:
        """What one more guess for all of them would take."""

    def draft(self, counts: Mapping[ChoiceState, int]) -> dict[ChoiceState, list[int]]:
        """At most so many guesses for each."""

    def passed_over(self, choices: list[ChoiceState], seconds: float) -> None:
        """A step of these went by without guesses."""

    def forget(self, choice: ChoiceState) -> None: ...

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


class Median:
    """Of the last few samples, so that an interrupted step does not count."""

    __slots__ = ("samples", "value")

    def __init__(self, value: float = 0.0) -> None:
        self.samples = deque([value] if value else [], maxlen=5)
        self.value = value

    def add(self, sample: float) -> None:
        self.samples.append(sample)
        self.value = sorted(self.samples)[(len(self.samples) - 1) // 2]


class StepCosts:
    """For one number of sequences. A guess's cost, in plain steps, is kept for each bit length of their number."""

    def __init__(self, sequences: int) -> None:
        self.plain = Median()
        self._prior = _PRIOR / sequences
        self._per_guess: dict[int, Median] = {}
        self._steps = self._since_plain = 0

    @property
    def stale(self) -> bool:
        """A plain step grows dearer with the context, so one is timed now and then."""
        return len(self.plain.samples) < _PLAIN_SAMPLES or self._since_plain >= _STALE_STEPS

    def seconds(self, guesses: int) -> float:
        known = self._per_guess.get(guesses.bit_length())
        return self.plain.value * (1 + guesses * (known.value if known else self._prior))

    def record(self, guesses: int, seconds: float) -> None:
        self._steps += 1
        self._since_plain = self._since_plain + 1 if guesses else 0
        if guesses:
            cost = max(0.0, seconds / self.plain.value - 1) / guesses
            self._per_guess.setdefault(guesses.bit_length(), Median(self._prior)).add(cost)
        else:
            self.plain.add(seconds)
        if self._steps % _FORGETTING_STEPS == 0:  # what was too dear is in the end tried again
            for size, known in self._per_guess.items():
                loss = max(1, int(known.value * 2 ** (size - 1)))  # in plain steps, so the dearest wait longest
                if self._steps // _FORGETTING_STEPS % loss == 0:
                    known.add(min(self._prior, known.value))
