"""How many of a layer's misses to copy and how many to leave to the CPU, learnt from the times of real steps."""

import numpy as np

from stoker.backends.experts.policy import STEADY_GAIN, Ints

_MEMORY = 0.99  # of each earlier sample, at each new one
_TRUSTED_AFTER = 8
_LARGEST_SURPRISE = 2.0
_HYSTERESIS = 0.03
_PROBE_AFTER = 128
_LEAST_MARGIN = 0.1
# Only the first steps rest on these: bytes a second over the link, from RAM, and for each further use of an expert.
_LINK_RATE, _RAM_RATE, _REUSE_RATE = 12e9, 25e9, 100e9


class Cost:
    """Seconds, as `experts * each + extra * per_extra`: a least-squares fit that forgets, and is never negative."""

    def __init__(self, each: float, per_extra: float = 0.0) -> None:
        self.each, self.per_extra = each, per_extra
        self.idle = 0  # calls since this side had any work
        self._samples = 0
        self._sums = [0.0] * 5

    def __call__(self, experts: Ints, extra: Ints | int = 1) -> np.typing.NDArray[np.float64]:
        return np.where(experts > 0, experts * self.each + extra * self.per_extra, 0.0)

    def record(self, experts: int, extra: int, seconds: float) -> None:
        if not experts:
            self.idle += 1
            return
        if self._samples >= _TRUSTED_AFTER:  # one pause must not move the split
            seconds = min(seconds, _LARGEST_SURPRISE * (experts * self.each + extra * self.per_extra))
        # A side that is seldom used has only old samples, which must give way sooner.
        memory = _MEMORY ** (1 + self.idle) if self._samples >= _TRUSTED_AFTER else 0.5
        terms = experts * experts, experts * extra, extra * extra, experts * seconds, extra * seconds
        self._sums = aa, ab, bb, ay, by = [memory * old + new for old, new in zip(self._sums, terms, strict=True)]
        self._samples, self.idle = self._samples + 1, 0
        spread = aa * bb - ab * ab
        # Samples that are all alike cannot tell the terms apart, and then the experts take the blame.
        per_extra = (aa * by - ab * ay) / spread if spread > 0.01 * aa * bb else 0.0
        self.per_extra = min(max(per_extra, 0.0), 0.9 * ay / ab)
        self.each = max((ay - ab * self.per_extra) / aa, 1e-9)


class Split:
    """Copies from pinned memory are `overlapped` with the CPU's work. Others occupy the host, so the times add."""

    def __init__(self, blob_bytes: int, overlapped: bool) -> None:
        self.device = Cost(blob_bytes / _LINK_RATE)
        self.cpu = Cost(blob_bytes / _RAM_RATE)
        self._combine = np.maximum if overlapped else np.add


class DecodeSplit(Split):
    """`quotas[m]` of m misses are copied. Each side's extra is its fixed cost."""

    def __init__(self, blob_bytes: int, overlapped: bool, most_misses: int) -> None:
        super().__init__(blob_bytes, overlapped)
        self._misses = np.arange(most_misses + 1, dtype=np.int32)
        self._settled = self.quotas = np.zeros_like(self._misses)
        self.revise()

    @property
    def margin(self) -> float:
        """How much more often than its victim an expert must be used, for later hits to pay for an extra copy."""
        return _LEAST_MARGIN + STEADY_GAIN * self.device.each / self.cpu.each

    def revise(self) -> None:
        misses = self._misses
        # The best quota is one of the two around the point where both sides end together, or all or nothing.
        even = (misses * self.cpu.each + self.cpu.per_extra - self.device.per_extra) / (
            self.cpu.each + self.device.each
        )
        options = np.stack([self._settled, np.floor(even), np.ceil(even), 0 * misses, misses])
        copied = options.clip(0, misses).astype(np.int32)
        seconds = self._combine(self.device(copied), self.cpu(misses - copied))
        seconds[0] *= 1 - _HYSTERESIS
        self._settled = self.quotas = copied[seconds.argmin(0), misses]
        if self.device.idle > _PROBE_AFTER:  # a side that gets no work would never show that it has become quicker
            self.quotas = np.maximum(self.quotas, np.minimum(misses, 1))
        elif self.cpu.idle > _PROBE_AFTER:
            self.quotas = np.minimum(self.quotas, np.maximum(misses - 1, 0))


class PrefillSplit(Split):
    """The CPU's extra is the uses that it computes, and the device's is the step's rows."""

    def __init__(self, blob_bytes: int, overlapped: bool) -> None:
        super().__init__(blob_bytes, overlapped)
        self.cpu.per_extra = blob_bytes / _REUSE_RATE

    def for_cpu(self, uses: Ints, rows: int) -> int:
        """`uses` has each miss's, fewest first, since a copy costs the same for any. Returns how many stay."""
        kept = np.arange(len(uses) + 1, dtype=np.int32)
        total_uses = np.concatenate([[0], uses.cumsum()]).astype(np.int32)
        best = int(self._combine(self.cpu(kept, total_uses), self.device(len(uses) - kept, rows)).argmin())
        if self.device.idle > _PROBE_AFTER:
            return min(best, max(len(uses) - 1, 0))
        return max(best, min(len(uses), 1)) if self.cpu.idle > _PROBE_AFTER else best
