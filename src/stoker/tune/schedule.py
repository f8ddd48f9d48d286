"""How long a run is, which lines each step takes, and at what rate."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ConfigError
from stoker.tune.settings import TuneSettings

# A small data set needs steps more than it needs fresh lines. Free text is overfitted sooner than a label.
_WANTED_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS, _MOST_CHAT_EPOCHS = 300, 2, 10, 3


def planned_steps(settings: TuneSettings, lines: int) -> int:
    per_epoch = math.ceil(lines / settings.lines_a_step)
    most = _MOST_CHAT_EPOCHS if settings.objective == "chat" else _MOST_EPOCHS
    epochs = settings.epochs or min(most, max(_FEWEST_EPOCHS, math.ceil(_WANTED_STEPS / per_epoch)))
    return settings.steps or math.ceil(epochs * per_epoch)


def default_rate(hidden_size: int) -> float:
    """An Adam step moves a layer's output in proportion to its width: 5e-4 at 576 wide, and 7e-5 at 4096."""
    return float(f"{min(1e-3, max(5e-5, 0.288 / hidden_size)):.1g}")


def rate_factor(progress: float, warmup: float) -> float:
    """A line up to 1, then a cosine down to 0."""
    if progress <= warmup:
        return progress / warmup if warmup else 1.0
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def lines_of_step(settings: TuneSettings, lines: int, step: int) -> tuple[int, list[int]]:
    """The epoch, and the lines' indexes. They depend on nothing else, so a run resumes from its step number."""
    per_epoch = math.ceil(lines / settings.lines_a_step)
    epoch, batch = divmod(step, per_epoch)
    # Batches differ by one line at most: a small last one would be a noisy step.
    start, stop = batch * lines // per_epoch, (batch + 1) * lines // per_epoch
    return epoch, _order(settings.seed, epoch, lines)[start:stop].tolist()


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, lines: int) -> NDArray[np.int64]:
    return np.random.default_rng((seed, epoch)).permutation(lines)


@dataclass
class Clock:
    """Progress is the further of steps over their number and of time over its budget."""

    planned: int
    dev_passes: int
    allowed: float = math.inf  # seconds, for steps alone
    step: int = 0
    step_seconds: float = 0.0
    dev_seconds: float = 0.0  # of one pass
    dev_done: int = 0

    def fit_to(self, minutes: float) -> None:
        """Once the first dev pass has been timed. Those to come may take a quarter of the budget, but one is needed."""
        if self.dev_seconds:
            self.dev_passes = max(1, min(self.dev_passes, int(15 * minutes / self.dev_seconds)))
        self.allowed = 60 * minutes - (1 + self.dev_passes) * self.dev_seconds
        if self.allowed <= 0:
            raise ConfigError(
                f"minutes is {minutes:g}, but scoring the dev data before and after takes {2 * self.dev_seconds:.0f} s"
            )

    def progress(self, steps_ahead: float = 0.0) -> float:
        seconds = self.step_seconds * (self.step + steps_ahead) / max(1, self.step)
        return max((self.step + steps_ahead) / self.planned, seconds / self.allowed)

    @property
    def finished(self) -> bool:
        return self.progress(1) > 1

    @property
    def dev_is_due(self) -> bool:
        passes_due = int(self.progress() * self.dev_passes + 1e-9)
        return self.finished or self.dev_done < min(passes_due, self.dev_passes - 1)

    @property
    def seconds_left(self) -> float:
        steps = self.step_seconds * max(0.0, 1 / self.progress() - 1)
        return 0 if self.finished else steps + self.dev_seconds * (self.dev_passes - self.dev_done)
