"""An experiment from its plan to its report."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import combinations
from pathlib import Path

from stoker.decisions.evaluation.decider import Json
from stoker.decisions.evaluation.report.page import write_page
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import write_text
from stoker.tune.base import Base
from stoker.tune.data import DataFile, fitted_to
from stoker.tune.experiment.ledger import VERSION, Ledger
from stoker.tune.experiment.plan import Plan
from stoker.tune.experiment.stages import Stages
from stoker.tune.experiment.targets import check_targets
from stoker.tune.experiment.work import Work, for_training
from stoker.tune.extra import require_extra
from stoker.tune.output import writing

REPORT, RESULTS, MODEL = "report.html", "results.json", "model"


def run_experiment(plan: Plan, progress: Progress = no_progress) -> Json:
    """Returns what it writes to results.json."""
    files = _checked_files(plan)
    require_extra()
    folders = {each.model: Base.open(for_training(each)).folder for each in plan.models.values()}
    with closing(Ledger(plan.output)) as ledger:
        ledger.log("run_started", version=VERSION, plan=str(plan.path))
        with writing(plan.output):  # should this run fail, an earlier one's must not pass for its own
            for name in (REPORT, RESULTS):
                (plan.output / name).unlink(missing_ok=True)
        results = Stages(plan, files, folders, ledger, Work(plan, files["dev"], progress)).run()
        targets = check_targets(plan.targets, results["base"], results["tuned"])
        for each in targets:
            ledger.log("target", **each)
        met = all(each["met"] for each in targets)
        stages = [{"name": each.name, "skipped": each.skipped, "seconds": each.seconds} for each in ledger.stages]
        results = {"version": VERSION, "met": met, "targets": targets, "stages": stages, **results}
        with suppress(OSError):  # the link is there already, or the file system has none
            (plan.output / MODEL).symlink_to(Path(results["model"]).name)
        if (plan.output / MODEL).is_symlink():
            results["model"] = str(plan.output / MODEL)
        write_text(plan.output / RESULTS, json.dumps(results, indent=2))
        _write_report(plan, results)
        ledger.log("run_finished", met=met)
    return results


def _write_report(plan: Plan, results: Json) -> None:
    write_page(
        plan.output / REPORT,
        Path(__file__).with_name("experiment.html"),
        plan=plan,
        results=results,
        sweep_losses={name: each["losses"] for name, each in results["sweep"].items()},
        chain_counts=list(_counts(results["chains"] or {})),
    )


def _counts(report: Json, heading: str = "") -> Iterator[list[str]]:
    for name, value in report.items():
        title = f"{heading}{name.replace('_', ' ')}"
        if isinstance(value, dict):
            yield from _counts(value, f"{title}: ")
        else:
            yield [title.capitalize(), f"{value:.3f}" if isinstance(value, float) else str(value)]


def _checked_files(plan: Plan) -> dict[str, DataFile]:
    files = {name: DataFile.read(path, "label") for name, path in plan.data.items()}
    for seen, other in combinations(files.values(), 2):
        seen.warn_of_overlap(other)
    if not plan.chains:
        fitted_to(files["train"], plan.train)
    return files
