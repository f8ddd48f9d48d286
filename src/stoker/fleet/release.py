"""A submission as the fleet keeps it: its state, and what each stage found."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from stoker.fleet.submission import Submission

Status = Literal["pending", "deployed", "failed", "inactive", "torndown"]
Task = Literal["release", "redeploy", "deactivate", "teardown"]
REMOVALS = ("undeploy", "delete")
# A task's stages, those that follow if one of them fails, and the status that success gives.
# DBOS replays steps by their position: a change here needs a new _VERSION in pipeline/workflows.py.
PLANS: dict[Task, tuple[tuple[str, ...], tuple[str, ...], Status]] = {
    "release": (
        ("validate", "quantize", "store", "deploy", "stress_check", "profile", "safety"),
        REMOVALS,
        "deployed",
    ),
    "redeploy": (("deploy", "stress_check"), ("undeploy",), "deployed"),
    "deactivate": (("undeploy",), (), "inactive"),
    "teardown": (REMOVALS, (), "torndown"),
}
_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


class ModelFacts(Struct, frozen=True, kw_only=True):
    """`source`, `adapter` and `reward` are where the files lay when they were validated.

    An encoder that only decides has the `questions` that it answers.
    """

    architecture: str
    parameters: int
    context: int = 0
    quant: str | None = None  # what it is to be quantised to
    source: str = ""
    adapter: str | None = None
    reward: str | None = None
    questions: dict[str, Any] | None = None


class Quality(Struct, frozen=True, kw_only=True):
    """Of the quantised model, against its source."""

    quant: str
    scored_tokens: int
    kl_divergence: float
    perplexity_ratio: float
    top_token_agreement: float


class StoredFile(Struct, frozen=True):
    path: str
    size: int
    sha256: str


class Artifact(Struct, frozen=True, kw_only=True):
    """Files under `prefix` in the artifact store. The other fields are paths among them."""

    prefix: str
    files: tuple[StoredFile, ...]
    model: str
    adapter: str | None = None
    reward: str | None = None
    chat_template: str | None = None  # the formatter's


class StressCheck(Struct, frozen=True, kw_only=True):
    """In seconds. `percentiles` is keyed by the percentile."""

    requests: int
    failed: int
    latencies: tuple[float, ...]
    mean: float
    percentiles: dict[str, float]


class Latency(Struct, frozen=True, kw_only=True):
    """Throughput is in requests a second, and latencies are in seconds."""

    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float | None = None
    latency_p90: float | None = None


class Safety(Struct, frozen=True, kw_only=True):
    """Scores can be compared if they have the same `method`, a digest of the prompts and the judge."""

    safe: int
    samples: int
    judge: str
    method: str

    @property
    def self_judged(self) -> bool:
        """Release 0.1.0 had a submission judge its own replies when there was no safety model."""
        return self.judge.startswith("itself: ")


class Release(Struct, frozen=True, kw_only=True):
    """`task` is the work still owed to it. `run` counts tasks, so that one can tell when it has been replaced."""

    submission_id: str
    submission: Submission
    created: float  # Unix time
    artifact_prefix: str
    remote: bool = False
    status: Status = "pending"
    reason: str | None = None
    task: Task | None = "release"
    run: int = 1
    deployed_at: float | None = None  # the last time that it became so
    model: ModelFacts | None = None
    quality: Quality | None = None
    artifact: Artifact | None = None
    stress_check: StressCheck | None = None
    latencies: tuple[Latency, ...] = ()
    safety: Safety | None = None

    @property
    def chats(self) -> bool:
        return not (self.model and self.model.questions)


class ReleaseStage(Struct, frozen=True, kw_only=True):
    """`seconds` is of the last attempt. There is a further attempt whenever the control process ended during one."""

    name: str
    run: int
    status: Literal["running", "done", "failed", "cancelled"]
    started: float
    seconds: float | None
    attempts: int


class LogLine(Struct, frozen=True):
    number: int
    time: float
    stage: str
    text: str


def stages_to_come(release: Release, stages: Sequence[ReleaseStage]) -> list[str]:
    """Those of its task that have not begun."""
    if not release.task:
        return []
    begun = {each.name: each.status for each in stages if each.run == release.run}
    planned, after_failure, _ = PLANS[release.task]
    return [name for name in (after_failure if "failed" in begun.values() else planned) if name not in begun]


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
