"""What speculation asks of a source of guesses, and what checking them costs."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from stoker.backends.runner import Readout
from stoker.engine.task import ChoiceState
from stoker.errors import EngineError

log = logging.getLogger("stoker")

# A first estimate of one more token for each sequence, as a share of a plain step. It is low, so that it gets tried.
_PRIOR = 0.15
_PLAIN_SAMPLES = 3
_STALE_STEPS = 64
_FORGETTING_STEPS = 256
_PRIOR_HITS = 0.8
# Only drafting shows whether it pays. A trial is of about so many guesses, and gets this share of the time.
_TRIAL_ROUNDS, _TRIAL_SHARE = 8, 0.01


class Drafter(Protocol):
    one_pass: bool  # whether a single round makes all of a draft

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


class TrackRecord:
    """How often a drafting model has been right, and how long its rounds take. A bad one is in the end forgotten."""

    def __init__(self) -> None:
        self._rate = Rate()
        self._rates: defaultdict[ChoiceState, Rate] = defaultdict(Rate)
        self._rounds: defaultdict[int, Median] = defaultdict(Median)
        self._credit = 0.0
        self._failed = False

    def chance(self, choice: ChoiceState) -> float:
        return self._rates[choice].given(self._rate.given(_PRIOR_HITS))

    def round_of(self, sequences: int) -> Median:
        return self._rounds[sequences.bit_length()]

    def learn(self, choice: ChoiceState, hits: Iterable[bool]) -> None:
        for hit in hits:
            self._rates[choice].record(hit)
            self._rate.record(hit)

    def forget(self, choice: ChoiceState) -> None:
        self._rates.pop(choice, None)

    def passed_over(self, sequences: int, seconds: float, catching_up: Callable[[], float] = float) -> None:
        self._credit += _TRIAL_SHARE * seconds
        trial = _TRIAL_ROUNDS * (self.round_of(sequences).value + seconds / 4)
        if self._credit >= trial and self._credit >= trial + catching_up():
            self._credit, self._rate = 0.0, Rate()
            self._rates.clear()
            self._rounds.clear()

    def attempt(self, guess: Callable[[], None]) -> bool:
        """Guesses are never needed, so only a failed device stops the engine."""
        try:
            guess()
        except EngineError:
            raise
        except Exception as error:
            log.log(logging.DEBUG if self._failed else logging.WARNING, "The draft model failed to run: %r", error)
            self._failed = True
            return False
        return True


def fitted(readout: Readout, size: int) -> Readout:
    """The same draw, over a drafter's vocabulary."""
    allowed, bias = (
        readout.allowed,
        readout.bias and {token: term for token, term in readout.bias.items() if token < size},
    )
    if allowed is not None and len(allowed) != (words := -(-size // 32)):
        allowed = np.pad(allowed[:words], (0, max(0, words - len(allowed))))
    return replace(readout, top=None, bias=bias, allowed=allowed)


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
