"""What each stage does. A result is JSON, and any files go in the folder that is given."""

import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from stoker.checkpoint.decision_settings import write_decision_settings
from stoker.checkpoint.selection import DECISION_SETTINGS
from stoker.config import Config
from stoker.decisions.evaluation.calibration import calibrate
from stoker.decisions.evaluation.decider import Asking
from stoker.decisions.evaluation.summary import summarize
from stoker.decisions.evaluation.trial import run_trial, sampled, with_options_shuffled
from stoker.decisions.labelled import Example
from stoker.system.files import writing
from stoker.system.progress import Progress
from stoker.system.textfile import Json, json_lines
from stoker.tune.chains import make_chains
from stoker.tune.data import DataFile
from stoker.tune.encoder.run import tune_heads
from stoker.tune.errors import NotFiniteError
from stoker.tune.experiment.plan import Calibrate, ExperimentPlan
from stoker.tune.merge import merge
from stoker.tune.output import METRICS, Output
from stoker.tune.run import tune_adapter
from stoker.tune.settings import TuneSettings

CHAINS = "train.jsonl"

_SMOKE_LINES = 4


def for_training(config: Config) -> Config:
    """Without the settings that only the engine reads."""
    names = ("model", "hf_token", "offline", "chat_template", "threads", "device", "dtype")
    return Config(**{name: getattr(config, name) for name in names})


@dataclass(frozen=True)
class StageRunner:
    """It is never given the test data, but to `evaluate`."""

    plan: ExperimentPlan
    dev: DataFile
    progress: Progress

    def probe(self, config: Config, folder: Path) -> Json:
        """The base is calibrated too, so that the tuned model gets no credit for that."""
        return self._calibrate(config, sampled(self.dev.items, self.plan.probe.limit), folder)

    def chains(self, config: Config, train: DataFile, folder: Path) -> Json:
        assert self.plan.chains
        _make(folder)
        return asdict(
            make_chains(config, train, folder / CHAINS, self.plan.chains, overwrite=True, progress=self.progress)
        )

    def smoke(self, config: Config, train: DataFile, settings: TuneSettings, folder: Path) -> Json:
        """A few steps, and a few answers of the result through the engine."""
        dev, output = self.dev.part(sampled(self.dev.items, _SMOKE_LINES)), Output(folder / "adapter", True)
        tuned = tune_adapter(for_training(config), train, dev, output, settings, self.progress, judged=False)
        answered = self._evaluate(replace(config, model=str(tuned.output)), dev.path, dev.items)
        return {"steps": tuned.steps, "answered": answered["count"]}

    def trial(self, config: Config, train: DataFile, settings: TuneSettings, folder: Path) -> Json:
        """A rate that is too high loses the sweep, and does not end it."""
        try:
            return self.train(config, train, settings, folder)
        except NotFiniteError:
            return {"dev": None, "losses": [], "dev_losses": []}

    def train(self, config: Config, train: DataFile, settings: TuneSettings, folder: Path) -> Json:
        tuned = tune_adapter(for_training(config), train, self.dev, Output(folder, True), settings, self.progress)
        events = json_lines(folder / METRICS, lambda _, event: event)
        return tuned.result | {
            "losses": [(each["step"], each["loss"]) for each in events if each["event"] == "step"],
            "dev_losses": [(each["step"], each["nll"]) for each in events if each["event"] == "dev"],
        }

    def heads(self, config: Config, train: DataFile, folder: Path) -> Json:
        """The folder becomes the whole model, calibrated."""
        tune_heads(for_training(config), train, self.dev, Output(folder, True), self.plan.encoder, self.progress)
        direct = replace(self.plan, calibrate=Calibrate(target_accuracy=self.plan.calibrate.target_accuracy))
        tuned = replace(config, model=str(folder), revision=None)
        return replace(self, plan=direct)._calibrate(tuned, self.dev.items, folder)

    def merge(self, adapter: Config, folder: Path) -> Json:
        merge(adapter, folder, dtype=self.plan.merge.dtype, overwrite=True, progress=self.progress)
        return {}

    def calibrate(self, merged: Config, folder: Path) -> Json:
        """The folder becomes the whole model, with links to the merged files beside its own calibration."""
        result = self._calibrate(merged, self.dev.items, folder)
        with writing(folder):
            for file in Path(merged.model).iterdir():
                if file.name != DECISION_SETTINGS:
                    _link(file, folder / file.name)
        return result

    def evaluate(self, config: Config, test: DataFile, folder: Path) -> Json:
        examples = with_options_shuffled(test.items) if self.plan.evaluate.shuffle_options else test.items
        return self._evaluate(config, test.path, examples)

    def _evaluate(self, config: Config, path: Path, examples: Sequence[Example]) -> Json:
        asking = Asking(config, concurrency=self.plan.evaluate.concurrency)
        with closing(asking.open()) as decider:
            return summarize(run_trial(asking, decider, path, examples, self.progress), self.plan.evaluate.bins)

    def _calibrate(self, config: Config, examples: Sequence[Example], folder: Path) -> Json:
        overrides = {name: value for name, value in asdict(self.plan.calibrate).items() if value is not None}
        most_escalated, accuracy = overrides.pop("max_escalated"), overrides.pop("target_accuracy", None)
        asking = Asking(config, overrides, self.plan.evaluate.concurrency)
        fitted = calibrate(asking, self.dev.path, examples, most_escalated, self.progress, accuracy)
        _make(folder)
        write_decision_settings(folder / DECISION_SETTINGS, fitted.settings)
        summary = summarize(fitted.trial)
        return {name: summary[name] for name in ("count", "accuracy", "nll", "ece")}


def _make(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)


def _link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(source, target)
