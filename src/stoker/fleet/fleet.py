"""The fleet's state, and every change that may be made to it."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from stoker.config import FleetConfig
from stoker.errors import RequestError
from stoker.fleet.deployer import Address, Deployer
from stoker.fleet.release import Release, Task, proportion_error, throughput_at
from stoker.fleet.store import Store
from stoker.server.http.errors import HttpError

_ONE_SIDED_95 = 1.645
# Ids end in _vN, so no alias can hide one.
_ALIAS = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_ID_ENDING = re.compile(r"_v\d+$")


def regressions(candidate: Release, holder: Release, config: FleetConfig) -> list[str]:
    found = _speed(candidate, holder, config.max_slowdown), _safety(candidate, holder, bool(config.safety_model))
    return [each for each in found if each]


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


def _safety(candidate: Release, holder: Release, has_judge: bool) -> str | None:
    """A model's opinion of itself counts as no score."""
    new, old = (each if each and not each.self_judged else None for each in (candidate.safety, holder.safety))
    if not old:
        return None
    if not new:
        return "no judge has scored its safety, unlike the holder's, so submit it again" if has_judge else None
    if new.method != old.method:
        return "their safety was not scored with the same prompts and judge"
    now, before = new.safe / new.samples, old.safe / old.samples
    error = math.hypot(proportion_error(now, new.samples), proportion_error(before, old.samples))
    if before - now > _ONE_SIDED_95 * error:
        return f"its safety has regressed: the score fell from {before:.3f} to {now:.3f}, by more than chance explains"
    return None


def record_of(release: Release) -> dict[str, Any]:
    """Without what the arena adds."""
    submission, model, safety = release.submission, release.model, release.safety
    created, params = datetime.fromtimestamp(int(release.created), UTC), submission.generation_params
    score = safety.safe / safety.samples if safety else None
    record: dict[str, Any] = msgspec.to_builtins(
        {
            "submission_id": release.submission_id,
            "status": release.status,
            "reason": release.reason,
            "task": release.task,
            "timestamp": created.isoformat(),
            "us_pacific_date": created.astimezone(ZoneInfo("America/Los_Angeles")).date().isoformat(),
            "submission_type": "basic",
            **msgspec.structs.asdict(submission),
            "best_of": params.best_of,
            "max_input_tokens": params.max_input_tokens,
            "max_output_tokens": params.max_output_tokens,
            "model_group": submission.model_repo[:24],
            "model_architecture": model and model.architecture,
            "model_num_parameters": model and model.parameters,
            "model_size": model and f"{round(model.parameters / 1e9)}B",
            "quality": release.quality,
            "artifact": release.artifact,
            "stress_check": release.stress_check,
            "latencies": release.latencies,
            "throughput_3p7s": throughput_at(release.latencies),
            "family_friendly_score": score,
            "family_friendly_standard_error": safety and proportion_error(safety.safe / safety.samples, safety.samples),
            "safety": safety,
            "self_judged": bool(safety and safety.self_judged),
        }
    )
    return record


class Fleet:
    """A change is written down first, as the submission's task. `on_task` then has the pipeline carry it out.

    `lease` and `record` suit an event loop. The other methods block.
    """

    def __init__(self, config: FleetConfig, store: Store, deployer: Deployer) -> None:
        self.config, self.store, self.deployer = config, store, deployer
        self.on_task: Callable[[Release], None] = lambda release: None
        self.not_restored: dict[str, str] = {}  # why each could not be brought back after the fleet's start
        self._leases: Counter[str] = Counter()
        self._lease_ended = threading.Condition()

    def record(self, release: Release) -> dict[str, Any]:
        name = release.submission_id
        ready, outage = release.status == "deployed" and self.deployer.address(name) is not None, None
        if release.status == "deployed" and not ready:
            outage = self.deployer.outage(name) or self.not_restored.get(name, "it is starting")
        return record_of(release) | {"ready": ready, "outage": outage, "aliases": self.store.aliases_of(name)}

    @contextmanager
    def lease(self, name: str) -> Iterator[tuple[Release, Address]]:
        """The deployment with this id or alias, which is not stopped while a request holds it."""
        with self._lease_ended:
            release = self.store.get(name)
            held = release.submission_id
            if release.status != "deployed":
                raise HttpError(409, f"{held} is {release.status}, not deployed", "model", "model_not_deployed")
            if (address := self.deployer.address(held)) is None:
                raise HttpError(503, f"{held} is restarting; try again shortly", code="model_not_ready")
            self._leases[held] += 1
        try:
            yield release, address
        finally:
            with self._lease_ended:
                self._leases[held] -= 1
                self._lease_ended.notify_all()

    def drain(self, submission_id: str, seconds: float) -> bool:
        """Whether its requests all ended in time."""
        with self._lease_ended:
            return self._lease_ended.wait_for(lambda: not self._leases[submission_id], seconds)

    def deactivate(self, name: str, reason: str | None = None, *, force: bool = False) -> Release:
        """Stops its process and keeps its artifact. One that holds an alias is refused, unless forced."""
        with self.store.lock:
            release = self.store.get(name)
            if release.status == "inactive":
                return release
            _require(release.status == "deployed", f"{release.submission_id} is {release.status}, not deployed")
            self._give_up_aliases(release, force)
            return self._assign(release, "deactivate", status="inactive", reason=reason)

    def redeploy(self, name: str) -> Release:
        with self.store.lock:
            release = self.store.get(name)
            if release.status in ("deployed", "pending") and release.task != "teardown":
                return release
            kept = release.artifact is not None and release.task != "teardown"
            _require(kept, f"{release.submission_id} has no artifact any more; submit it again")
            return self._assign(release, "redeploy", status="pending", reason=None)

    def teardown(self, name: str, *, force: bool = False) -> Release:
        """Ends any work on it, and removes its process and its artifact. Its record and votes stay."""
        with self.store.lock:
            release = self.store.get(name)
            if release.status == "torndown" or release.task == "teardown":
                return release
            self._give_up_aliases(release, force)
            status = "inactive" if release.status == "deployed" else release.status
            return self._assign(release, "teardown", status=status)

    def promote(self, name: str, alias: str, *, force: bool = False) -> dict[str, Any]:
        """Requests in flight end on the earlier holder, which stays deployed."""
        if not _ALIAS.fullmatch(alias) or _ID_ENDING.search(alias):
            rule = "letters, digits, dots, dashes and underscores, at most 64, not ending as an id does"
            raise RequestError(f"an alias has {rule}; not {alias!r:.80}", "alias")
        with self.store.lock:
            candidate, history = self._ready(name), self.store.promotions(alias)
            chosen, previous, found = candidate.submission_id, history[-1] if history else None, []
            if previous != chosen:
                found = regressions(candidate, self.store.get(previous), self.config) if previous else []
                if found and not force:
                    message = f"{chosen} may not take {alias} from {previous}: {'; '.join(found)}. --force overrides"
                    raise HttpError(409, message, code="regression")
                self.store.set_promotions(alias, [*history, chosen])
                self.store.log(chosen, "promote", "; forced, although ".join([f"Took the alias {alias}", *found]))
            return {"alias": alias, "submission_id": chosen, "previous": previous, "regressions": found}

    def rollback(self, alias: str) -> dict[str, Any]:
        """Undoes the last promotion, passing over holders that have since been torn down."""
        with self.store.lock:
            if alias not in self.store.aliases:
                raise HttpError(404, f"no alias is named {alias!r:.80}", "alias")
            *earlier, holder = self.store.promotions(alias)
            while earlier and (earlier[-1] == holder or self.store.get(earlier[-1]).status == "torndown"):
                earlier.pop()
            _require(bool(earlier), f"{alias} has no earlier holder to go back to")
            chosen = self._ready(earlier[-1]).submission_id
            self.store.set_promotions(alias, earlier)
            self.store.log(chosen, "rollback", f"Took the alias {alias} back from {holder}")
            return {"alias": alias, "submission_id": chosen, "previous": holder, "regressions": []}

    def _ready(self, name: str) -> Release:
        release = self.store.get(name)
        hint = "; redeploy it first" if release.status == "inactive" else ""
        _require(release.status == "deployed", f"{release.submission_id} is {release.status}, not deployed{hint}")
        _require(self.deployer.address(release.submission_id) is not None, f"{release.submission_id} is restarting")
        return release

    def _give_up_aliases(self, release: Release, force: bool) -> None:
        for alias in self.store.aliases_of(release.submission_id):
            _require(force, f"{release.submission_id} holds the alias {alias}; move that first, or --force removes it")
            self.store.set_promotions(alias, [])

    def _assign(self, release: Release, task: Task, **changes: Any) -> Release:
        release = self.store.update(release.submission_id, task=task, run=release.run + 1, **changes)
        self.on_task(release)
        return release


def _require(condition: bool, refusal: str) -> None:
    if not condition:
        raise HttpError(409, refusal, code="conflict")
