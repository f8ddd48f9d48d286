"""An experiment from its plan to its report."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from stoker.checkpoint.identity import model_identity
from stoker.checkpoint.selection import DECISION_SETTINGS
from stoker.config import Config
from stoker.decisions.evaluation.report.page import write_page
from stoker.errors import ConfigError, StokerError
from stoker.llm.bundle import open_bundle
from stoker.system.files import writing
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import Json, read_text, write_text
from stoker.tune.base import Base
from stoker.tune.data import DataFile, fitted_to, hold_out, read_files
from stoker.tune.encoder.run import is_encoder
from stoker.tune.errors import require_extra
from stoker.tune.experiment.ledger import VERSION, Done, Ledger, ModelKey
from stoker.tune.experiment.plan import ExperimentPlan, changed, check_targets
from stoker.tune.experiment.work import CHAINS, StageRunner, for_training
from stoker.tune.settings import TuneSettings

logger = logging.getLogger("stoker")
REPORT, RESULTS, MODEL = "report.html", "results.json", "model"


@dataclass(frozen=True)
class Stages:
    """`folders` has the files of each candidate, and `encoders` names those that are no language models."""

    plan: ExperimentPlan
    files: Mapping[str, DataFile]
    folders: Mapping[str, Path]
    encoders: Collection[str]
    ledger: Ledger
    work: StageRunner

    def run(self) -> Json:
        """Each encoder is tuned, and so is the most promising language model. The dev data chooses among them."""
        finalists = {name: self._heads(name) for name in self.encoders}
        results: Json = {
            "chosen_settings": None,
            "probes": {},
            "chains": None,
            "sweep": {},
            "train": None,
            "base": None,
        }
        if others := [name for name in self.plan.models if name not in self.encoders]:
            results, final = self._language_model(others)
            finalists[results["chosen_base"]] = final
        on_dev = {name: each.result for name, each in finalists.items()}
        chosen = self._choose("model", on_dev) if len(finalists) > 1 else next(iter(finalists))
        tested = {
            name: self._evaluate(
                name if name in self.encoders else "tuned", _at(self.plan.models[name], each), each.digest
            )
            for name, each in finalists.items()
        }
        compared = {name: {"dev": on_dev[name], "test": tested[name]} for name in finalists if len(finalists) > 1}
        model = str(finalists[chosen].folder)
        return results | {"model": model, "chosen_base": chosen, "tuned": tested[chosen], "compared": compared}

    def _heads(self, name: str) -> Done:
        config, train = self.plan.models[name], self.files["train"]
        settings = [self.plan.encoder, self.plan.calibrate.target_accuracy]
        inputs = self._asking(config, self._identity(config), "dev") | {
            "train data": train.digest,
            "settings": settings,
        }
        return self.ledger.stage("heads", inputs, partial(self.work.heads, config, train), name)

    def _language_model(self, names: list[str]) -> tuple[Json, Done]:
        plan, stage = self.plan, self.ledger.stage
        probes = {name: self._probe(name) for name in names}
        chosen = self._choose("base", {name: each.result for name, each in probes.items()})
        base = plan.models[chosen]
        chains = self._chains(base)
        data = DataFile.read(chains.folder / CHAINS, "label") if chains else self.files["train"]
        shared = {
            "base": self._identity(base),
            "device": _bearing_on_results(for_training(base)),
            "train data": chains.digest if chains else self.files["train"].digest,
            "dev data": self.files["dev"].digest,
        }

        def fit(name: str, work: Any, settings: TuneSettings, part: str = "") -> Done:
            return stage(name, shared | {"settings": settings}, partial(work, base, data, settings), part)

        if plan.smoke.steps:
            first = plan.sweep[0].short if plan.sweep else plan.train
            fit("smoke", self.work.smoke, changed(first, {"steps": plan.smoke.steps, "dev_passes": 1}))
        trials = {each.name: fit("sweep", self.work.trial, each.short, each.name).result for each in plan.sweep}
        best = self._choose("settings", {name: each["dev"] for name, each in trials.items()}) if trials else None
        trained = fit(
            "train", self.work.train, next((each.full for each in plan.sweep if each.name == best), plan.train)
        )

        inputs = {"base": shared["base"], "adapter": trained.digest, "settings": plan.merge}
        merged = stage("merge", inputs, partial(self.work.merge, _at(for_training(base), trained)))
        inputs = self._asking(base, merged.digest, "dev") | {"settings": plan.calibrate}
        final = stage("calibrate", inputs, partial(self.work.calibrate, _at(base, merged)))
        calibrated_base = replace(base, decisions=str(probes[chosen].folder / DECISION_SETTINGS))
        return {
            "chosen_base": chosen,
            "chosen_settings": best,
            "probes": {name: each.result for name, each in probes.items()},
            "chains": chains.result if chains else None,
            "sweep": trials,
            "train": trained.result,
            "base": self._evaluate("base", calibrated_base, [shared["base"], probes[chosen].digest]),
        }, final

    def _probe(self, name: str) -> Done:
        config = self.plan.models[name]
        inputs = self._asking(config, self._identity(config), "dev") | {
            "settings": [self.plan.probe, self.plan.calibrate]
        }
        return self.ledger.stage("probe", inputs, partial(self.work.probe, config), name)

    def _chains(self, base: Config) -> Done | None:
        if not self.plan.chains:
            return None
        inputs = self._asking(base, self._identity(base), "train") | {"settings": self.plan.chains}
        return self.ledger.stage("chains", inputs, partial(self.work.chains, base, self.files["train"]))

    def _evaluate(self, part: str, config: Config, model: object) -> Json:
        inputs = self._asking(config, model, "test") | {"settings": self.plan.evaluate}
        return self.ledger.stage(
            "evaluate", inputs, partial(self.work.evaluate, config, self.files["test"]), part
        ).result

    def _choose(self, what: str, on_dev: Mapping[str, Json | None]) -> str:
        def rank(figures: Json) -> tuple[float, float]:
            accuracy, nll = -figures["accuracy"], figures["nll"]
            return (accuracy, nll) if self.plan.choose_by == "accuracy" else (nll, accuracy)

        if not (ranks := {name: rank(each) for name, each in on_dev.items() if each}):
            raise StokerError("the loss was not finite in any trial of the sweep; try lower learning rates")
        chosen = min(ranks, key=ranks.__getitem__)
        logger.info("Chose the %s %s, by %s on the dev data", what, chosen, self.plan.choose_by)
        self.ledger.log("chose", stage="choose", what=what, chosen=chosen, by=self.plan.choose_by, dev=on_dev)
        return chosen

    def _asking(self, config: Config, model: object, data: str) -> dict[str, object]:
        return {"model": model, "engine": _bearing_on_results(config), f"{data} data": self.files[data].digest}

    def _identity(self, config: Config) -> ModelKey:
        folder = self.folders[config.model]
        return ModelKey(config.model, model_identity(Config(model=config.model), folder), folder)


def _at(config: Config, stage: Done) -> Config:
    return replace(config, model=str(stage.folder), revision=None, decisions=None)


def _bearing_on_results(config: Config) -> list[object]:
    template = config.chat_template and read_text(Path(config.chat_template))
    paths_and_means: dict[str, Any] = dict.fromkeys(("threads", "hf_token", "chat_template", "decisions"))
    return [replace(config, model="-", offline=False, **paths_and_means), template]


def run_experiment(plan: ExperimentPlan, progress: Progress = no_progress) -> Json:
    """Returns what it writes to results.json."""
    files = _checked_files(plan, progress)
    encoders = [name for name, each in plan.models.items() if is_encoder(each)]
    if len(encoders) < len(plan.models):
        require_extra()
    elif (
        plan.sweep or plan.chains or replace(plan.train, dev_share=None, allow_overlap=False, seed=0) != TuneSettings()
    ):
        raise ConfigError(f"{plan.path} has only encoders, which take [encoder], and not [train], [sweep] or [chains]")
    folders = {
        each.model: open_bundle(each, quiet=True).checkpoint.path
        if name in encoders
        else Base.open(for_training(each)).folder
        for name, each in plan.models.items()
    }
    with closing(Ledger(plan.output)) as ledger:
        ledger.log("run_started", version=VERSION, plan=str(plan.path))
        with writing(plan.output):  # should this run fail, an earlier one's must not pass for its own
            for name in (REPORT, RESULTS):
                (plan.output / name).unlink(missing_ok=True)
        results = Stages(plan, files, folders, encoders, ledger, StageRunner(plan, files["dev"], progress)).run()
        targets = check_targets(plan.targets, results["base"], results["tuned"])
        for each in targets:
            ledger.log("target", **each)
        met = all(each["met"] for each in targets)
        stages = [{"name": each.name, "skipped": each.skipped, "seconds": each.seconds} for each in ledger.stages]
        results = {"version": VERSION, "met": met, "targets": targets, "stages": stages, **results}
        with suppress(OSError):  # the file system may have no links
            if (plan.output / MODEL).is_symlink():
                (plan.output / MODEL).unlink()
            (plan.output / MODEL).symlink_to(Path(results["model"]).relative_to(plan.output))
        if (plan.output / MODEL).is_symlink():
            results["model"] = str(plan.output / MODEL)
        write_text(plan.output / RESULTS, json.dumps(results, indent=2))
        _write_report(plan, results)
        ledger.log("run_finished", met=met)
    return results


def compared_summaries(results: Json) -> dict[str, Json]:
    """On the test data, by the title of each one's column."""
    tuned = {f"{name}, tuned": each["test"] for name, each in results["compared"].items()}
    return ({"base": results["base"]} if results["base"] else {}) | (tuned or {"tuned": results["tuned"]})


def _write_report(plan: ExperimentPlan, results: Json) -> None:
    write_page(
        plan.output / REPORT,
        Path(__file__).with_name("experiment.html"),
        plan=plan,
        dev_name=plan.data["dev"].name if "dev" in plan.data else f"a held-out part of {plan.data['train'].name}",
        results=results,
        columns=compared_summaries(results),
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


def _checked_files(plan: ExperimentPlan, progress: Progress) -> dict[str, DataFile]:
    files = read_files(plan.data, replace(plan.train, objective="label"), plan.columns, progress)
    if "dev" not in files:
        files["train"], dev = hold_out(files["train"], plan.train)
        if not dev:
            raise ConfigError(f"{plan.data['train']} has too few lines to hold any out; name a dev file in [data]")
        files["dev"] = dev
    if not plan.chains:
        fitted_to(files["train"], plan.train)
    return files
