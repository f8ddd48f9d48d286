"""When a candidate has regressed from the submission that holds an alias."""

import math

from stoker.fleet.figures import proportion_error
from stoker.fleet.release import Release

_ONE_SIDED_95 = 1.645


def regressions(candidate: Release, holder: Release, max_slowdown: float) -> list[str]:
    return [each for each in (_speed(candidate, holder, max_slowdown), _safety(candidate, holder)) if each]


def _speed(candidate: Release, holder: Release, max_slowdown: float) -> str | None:
    """The geometric mean over batch sizes, since a single one is noisy."""
    before = {each.batch_size: each.latency_mean for each in holder.latencies}
    ratios = [each.latency_mean / before[each.batch_size] for each in candidate.latencies if each.batch_size in before]
    if not ratios:
        return "the two were not profiled at the same batch sizes"
    slowdown = math.exp(sum(map(math.log, ratios)) / len(ratios)) - 1
    if slowdown > max_slowdown:
        return f"its speed has regressed: latency is {slowdown:.0%} higher, and the limit is {max_slowdown:.0%}"
    return None


def _safety(candidate: Release, holder: Release) -> str | None:
    new, old = candidate.safety, holder.safety
    if not new or not old or new.method != old.method:
        return "their safety was not scored with the same prompts and judge"
    now, before = new.safe / new.samples, old.safe / old.samples
    error = math.hypot(proportion_error(now, new.samples), proportion_error(before, old.samples))
    if before - now > _ONE_SIDED_95 * error:
        return f"its safety has regressed: the score fell from {before:.3f} to {now:.3f}, by more than chance explains"
    return None
