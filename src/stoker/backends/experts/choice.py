"""Choosing between two strategies by the times of whole steps, since a benchmark of their parts can mislead."""

from collections import deque
from statistics import median

from stoker.planning.plan import Strategy

_SAMPLES = 16
_SETTLING = 4  # steps that may capture graphs or learn a split
_FIRST_TRIAL = 48
_HYSTERESIS = 0.07
_HOPELESS = 2.0
_DRIFT = 1.3
_LEAST_WAIT, _MOST_WAIT = 256, 4096
_MOST_REGRET = 0.03  # the share of all time that trials may lose


class Choice:
    """Now and then it tries the rival for a few steps, and it changes over only for a clear gain."""

    def __init__(self, preferred: Strategy, rival: Strategy) -> None:
        self.preferred, self._rival = preferred, rival
        self._times: deque[float] = deque(maxlen=_SAMPLES)
        self._trial: list[float] | None = None
        self._steps = self._earliest = 0
        self._due, self._wait = _FIRST_TRIAL, _LEAST_WAIT
        self._compared_at: float | None = None

    @property
    def current(self) -> Strategy:
        return self.preferred if self._trial is None else self._rival

    def record(self, seconds: float) -> None:
        """A step that ran with `current`."""
        if self._trial is not None:
            self._trial.append(seconds)
            self._judge(self._trial)
            return
        self._times.append(seconds)
        self._steps += 1
        drifted = self._compared_at and not 1 / _DRIFT < median(self._times) / self._compared_at < _DRIFT
        if self._steps >= max(self._earliest, _FIRST_TRIAL if drifted else self._due):
            self._trial = []

    def _judge(self, trial: list[float]) -> None:
        samples, usual = trial[_SETTLING:], median(self._times)
        if len(samples) < 3 or (len(samples) < _SAMPLES and min(samples) < _HOPELESS * usual):
            return
        if median(samples) < (1 - _HYSTERESIS) * usual:
            self.preferred, self._rival = self._rival, self.preferred
            self._times, self._wait = deque(samples, _SAMPLES), _LEAST_WAIT
        lost = abs(median(samples) - usual) * len(trial)
        self._compared_at = median(self._times)
        self._earliest = int(lost / _MOST_REGRET / self._compared_at)
        self._trial, self._steps, self._due, self._wait = None, 0, self._wait, min(2 * self._wait, _MOST_WAIT)
