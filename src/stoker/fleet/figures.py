"""A record's figures, as Chaiverse defines them."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stoker.fleet.release import Latency, StressCheck

_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


def summarise_stress(latencies: Sequence[float], failed: int = 0) -> StressCheck:
    return StressCheck(
        requests=len(latencies) + failed,
        failed=failed,
        latencies=tuple(latencies),
        mean=float(np.mean(latencies)),
        percentiles={str(each): float(np.percentile(latencies, each)) for each in _PERCENTILES},
    )


def throughput_at(profile: Sequence[Latency], seconds: float = 3.7) -> float | None:
    """The batch size at which mean latency first reaches `seconds`, over `seconds`. None outside the measured range."""
    for low, high in pairwise(sorted(profile, key=lambda each: each.batch_size)):
        if low.latency_mean <= seconds <= high.latency_mean:
            size = np.interp(seconds, (low.latency_mean, high.latency_mean), (low.batch_size, high.batch_size))
            return round(float(size) / seconds, 2)
    return None


def proportion_error(proportion: float, samples: int) -> float:
    return math.sqrt(proportion * (1 - proportion) / samples)
