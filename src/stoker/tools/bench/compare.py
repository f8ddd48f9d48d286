"""Whether one report is slower than another by more than their noise."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from stoker.tools.bench.report import Case, Facts, Metric, Report

_STANDARD_ERRORS = 3

Verdict = Literal["regression", "improvement", "within noise", "not compared"]


@dataclass(frozen=True)
class Change:
    """`noise` is the most relative change, in the same direction, that the spread between rounds could explain."""

    case: str
    metric: str
    before: float
    after: float
    verdict: Verdict
    noise: float | None = None


def mismatches(before: Report, after: Report) -> list[str]:
    """The reasons why two reports do not measure the same thing."""
    if before.kind != after.kind:
        return [f"one is from `bench {before.kind}` and the other from `bench {after.kind}`"]
    found = [f"different machines: {each}" for each in differences(before.machine, after.machine)]
    found += [f"different workloads: {each}" for each in differences(before.workload, after.workload)]
    names = {case.name for case in before.cases} ^ {case.name for case in after.cases}
    return found + [f"different workloads: only one has the case '{name}'" for name in sorted(names)]


def differences(before: Facts, after: Facts) -> list[str]:
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{key} was {before.get(key)!r} and is {after.get(key)!r}" for key in changed]


def compare(before: Report, after: Report, threshold: float) -> list[Change]:
    later = {case.name: case for case in after.cases}
    return [each for case in before.cases if case.name in later for each in _changes(case, later[case.name], threshold)]


def _changes(before: Case, after: Case, threshold: float) -> list[Change]:
    # A server that drops requests has more time for the others, so its times would flatter it.
    if before.failed or after.failed:
        verdict: Verdict = "regression" if after.failed else "not compared"
        return [Change(before.name, "failed requests", before.failed, after.failed, verdict)]
    shared = [name for name in before.metrics if name in after.metrics]
    return [_change(before.name, name, before.metrics[name], after.metrics[name], threshold) for name in shared]


def _change(case: str, name: str, before: Metric, after: Metric, threshold: float) -> Change:
    """In logarithms, so that half the rate and twice the time weigh the same."""
    noise = _STANDARD_ERRORS * math.sqrt(_squared_error(before) + _squared_error(after))
    gain = math.log(after.median / before.median) * (1 if before.better == "higher" else -1)
    verdict: Verdict = "within noise"
    if abs(gain) > max(noise, math.log1p(threshold)):
        verdict = "improvement" if gain > 0 else "regression"
    return Change(
        case,
        f"{name} ({before.unit})",
        before.median,
        after.median,
        verdict,
        math.expm1(math.copysign(noise, after.median - before.median)),
    )


def _squared_error(metric: Metric) -> float:
    """From the median deviation, scaled to a normal distribution's, so that one stalled round hides no regression."""
    deviation = 1.4826 * statistics.median(abs(math.log(value / metric.median)) for value in metric.rounds)
    return math.pi / 2 * deviation**2 / len(metric.rounds)
