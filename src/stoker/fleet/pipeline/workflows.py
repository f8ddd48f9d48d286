"""Runs each task as a DBOS workflow with a step for each stage, so that a restart resumes at the stage in hand."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import sqlalchemy as sa
from dbos import DBOS, SetWorkflowID

from stoker.errors import StokerError
from stoker.fleet.artifacts import remove_folder
from stoker.fleet.pipeline import deploying, measuring, packaging, safety
from stoker.fleet.pipeline.attempt import Attempt, Workshop
from stoker.fleet.release import PLANS, REMOVALS, Release, Status, Task
from stoker.fleet.store import storable

log = logging.getLogger("stoker")

STAGES: dict[str, Callable[[Attempt], object]] = {
    "validate": packaging.validate,
    "quantize": packaging.quantize,
    "store": packaging.store,
    "deploy": deploying.deploy,
    "stress_check": measuring.stress_check,
    "profile": measuring.profile,
    "safety": safety.score_safety,
    "undeploy": deploying.undeploy,
    "delete": deploying.delete,
}
_VERSION = "1"  # under a new one, tasks start afresh
_QUEUE = "releases"  # one at a time, so that none spoils another's profile
_RESTORE_SECONDS = 30


class _Stopping(BaseException):
    """DBOS records no outcome for what is not an Exception, so the step runs again at the next start."""


class _Pipeline:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._store = shop, shop.fleet.store
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        # A stage's failure is its result. What escapes is the database's, and is worth waiting out.
        stage, finish = (
            DBOS.step(name=each.__name__, retries_allowed=True, max_attempts=12, max_interval_seconds=60)
            for each in (self._stage, self._finish)
        )

        @stage
        def run_stage(submission_id: str, run: int, name: str) -> str | None:
            return self._stage(submission_id, run, name)

        @finish
        def end_task(submission_id: str, run: int, status: Status, failures: list[str]) -> None:
            self._finish(submission_id, run, status, failures)

        @DBOS.workflow(name="task", max_recovery_attempts=None)
        def workflow(submission_id: str, run: int, task: Task) -> None:
            stages, after_failure, status = PLANS[task]
            for name in stages:
                if failure := run_stage(submission_id, run, name):
                    further = [run_stage(submission_id, run, each) for each in after_failure]
                    return end_task(submission_id, run, "failed", [failure, *filter(None, further)])
            return end_task(submission_id, run, status, [])

        self._workflow = workflow

    def start(self, release: Release) -> None:
        """A workflow's id is its task's, so starting it twice runs it once."""
        assert release.task
        arguments = release.submission_id, release.run, release.task
        with SetWorkflowID(_workflow_id(release)):
            if release.status == "pending" and release.task != "teardown":
                DBOS.enqueue_workflow(_QUEUE, self._workflow, *arguments)
            else:
                DBOS.start_workflow(self._workflow, *arguments)
        DBOS.wake_queue(_QUEUE)

    def resume(self) -> None:
        """DBOS recovers the workflows that it knows. This covers a task whose workflow never began, or gave up."""
        with self._store.lock:
            for release in self._store.releases():
                if not release.task:
                    continue
                if (known := DBOS.get_workflow_status(_workflow_id(release))) is None:
                    self.start(release)
                elif known.status not in ("PENDING", "ENQUEUED"):
                    self.start(self._store.update(release.submission_id, run=release.run + 1))

    def restore(self, deployed: list[Release]) -> None:
        """Brings back what was deployed, and keeps trying those that fail."""
        try:
            deployed = [each for each in deployed if not self._restored(each)]
        finally:
            self._shop.restored.set()
        while deployed and not self._shop.stopping.wait(_RESTORE_SECONDS):
            deployed = [each for each in deployed if not self._restored(each)]

    def _restored(self, release: Release) -> bool:
        attempt = Attempt(self._shop, release, "deploy")
        with self._turns[attempt.name], attempt.interruptible():
            try:
                attempt.check()
                deploying.start(attempt)
            except StokerError as error:
                if not attempt.replaced and not self._shop.stopping.is_set():
                    log.warning("%s cannot be restarted yet: %s", attempt.name, error)
                    attempt.log(f"Cannot be restarted yet: {error}")
                    self._shop.fleet.not_restored[attempt.name] = storable(f"it cannot be restarted yet: {error}")
                    return False
        self._shop.fleet.not_restored.pop(attempt.name, None)
        return True

    def _stage(self, submission_id: str, run: int, name: str) -> str | None:
        """The reason for its failure, if it fails."""
        with self._turns[submission_id]:
            release = self._store.get(submission_id)
            if release.run != run:
                return "replaced"
            self._halt_if_stopping()
            attempt, began = Attempt(self._shop, release, name), time.monotonic()
            self._store.begin_stage(release, name)
            failure = _failure_of(attempt)
            if failure:
                self._halt_if_stopping()
                attempt.log("Cancelled" if attempt.replaced else f"Failed: {failure}")
            status = "done" if not failure else "cancelled" if attempt.replaced else "failed"
            self._store.end_stage(release, name, status, time.monotonic() - began)
            return failure and storable(attempt.redacted(f"{name}: {failure}"))

    def _finish(self, submission_id: str, run: int, status: Status, failures: list[str]) -> None:
        with self._store.lock:
            release = self._store.get(submission_id)
            if release.run == run:
                reason = "; then ".join(failures) or release.reason
                deployed_at = time.time() if status == "deployed" else release.deployed_at
                self._store.update(submission_id, status=status, task=None, reason=reason, deployed_at=deployed_at)
                log.info("%s is %s%s", submission_id, status, f": {reason}" if reason else "")

    def _halt_if_stopping(self) -> None:
        if self._shop.stopping.is_set():
            raise _Stopping


def _failure_of(attempt: Attempt) -> str | None:
    try:
        with nullcontext() if attempt.stage in REMOVALS else attempt.interruptible():
            STAGES[attempt.stage](attempt)
    except sa.exc.OperationalError:
        raise
    except (StokerError, OSError) as error:
        return str(error) or type(error).__name__
    except Exception as error:
        log.exception("%s failed in %s", attempt.name, attempt.stage)
        return f"internal error ({type(error).__name__}); the server's log has the details"
    return None


def _workflow_id(release: Release) -> str:
    return f"{release.artifact_prefix}/{release.run}/{_VERSION}"


@contextmanager
def running_pipeline(shop: Workshop) -> Iterator[None]:
    """DBOS is a singleton, so a process can run one at a time."""
    fleet, url = shop.fleet, shop.fleet.store.engine.url
    if url.drivername == "sqlite":  # a file of its own, so that its polling never holds up a vote
        url = url.set(database=f"{url.database}.workflows")
    location = url.set(drivername=url.get_backend_name()).render_as_string(hide_password=False)
    DBOS(
        config={
            "name": "stoker-fleet",
            "system_database_url": location,
            "application_version": _VERSION,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    pipeline = _Pipeline(shop)
    restorer = threading.Thread(target=pipeline.restore, args=[fleet.store.releases("deployed")], daemon=True)
    try:
        wanted = {each.submission_id for each in fleet.store.releases() if each.status == "deployed" or each.task}
        for name in fleet.deployer.names() - wanted:
            fleet.deployer.remove(name)
        for folder in (fleet.config.folder / "work").glob("*"):
            if folder.name not in wanted:
                remove_folder(folder)
        restorer.start()
        DBOS.launch()
        DBOS.register_queue(_QUEUE, worker_concurrency=1)
        fleet.on_task = pipeline.start
        pipeline.resume()
        yield
    finally:
        shop.stopping.set()
        fleet.deployer.close()
        DBOS.destroy(destroy_registry=True)
