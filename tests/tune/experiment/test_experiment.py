import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from stoker.errors import ConfigError
from stoker.tune.experiment.ledger import Ledger
from tests.decisions.evaluation.samples import run
from tests.support import ROOT
from tests.tiny import save_tiny
from tests.tune.tasks import colours, read_lines, write_lines

PLAN = """
models = ["first", "second"]
data = { train = "train.jsonl", dev = "dev.jsonl", test = "test.jsonl" }
engine = { device = "cpu", threads = 1, max_model_len = 512 }
sweep = { learning_rate = [1e-6, 5e-3], steps = 2 }
train = { steps = 3, batch_size = 3, dev_passes = 1 }
targets = { nll = { at_most = 99 } }
"""


class Experiment:
    def __init__(self, folder, base):
        self.folder, self.plan, self.output = folder, folder / "plan.toml", folder / "plan.run"
        shutil.copytree(base, folder / "first")
        save_tiny(folder / "second", hidden_size=48, intermediate_size=32)
        for name, start in (("train", 0), ("dev", 20), ("test", 40)):
            write_lines(folder / f"{name}.jsonl", colours(6, start))
        self.plan.write_text(PLAN)

    def edit(self, old, new):
        assert old in self.plan.read_text()
        self.plan.write_text(self.plan.read_text().replace(old, new))

    def run(self, status=0):
        """The stages that ran, by the log."""
        before = len(self.events()) if self.output.exists() else 0
        assert run("experiment", self.plan) == status
        return [each["stage"] for each in self.events()[before:] if each["event"] == "finished"]

    def events(self):
        return read_lines(self.output / "events.jsonl")

    def results(self):
        return json.loads((self.output / "results.json").read_text())


@pytest.fixture
def experiment(tmp_path, base):
    return Experiment(tmp_path, base)


def test_a_rerun_skips_and_redoes_the_right_stages(experiment):
    sweep, evaluate = ["sweep learning_rate=1e-06", "sweep learning_rate=0.005"], ["evaluate base", "evaluate tuned"]
    assert experiment.run() == [
        "probe first",
        "probe second",
        "smoke",
        *sweep,
        "train",
        "merge",
        "calibrate",
        *evaluate,
    ]
    first = experiment.results()
    assert first["probes"][first["chosen_base"]]["accuracy"] == max(
        each["accuracy"] for each in first["probes"].values()
    )

    experiment.edit("at_most = 99", "at_most = 0")
    (train := experiment.folder / "train.jsonl").write_bytes(train.read_bytes().replace(b"\n", b"\r\n"))
    assert experiment.run(status=3) == []
    assert experiment.results()["tuned"] == first["tuned"]
    page = (experiment.output / "report.html").read_text()
    assert (page.count("<svg"), page.count(">missed<")) == (4, 1)

    # No choice is made again for other test data, and a merge that comes out the same redoes nothing after it.
    write_lines(experiment.folder / "test.jsonl", colours(3, 60))
    shutil.rmtree(experiment.output / "merge")
    assert experiment.run(status=3) == ["merge", *evaluate]

    experiment.edit("steps = 3", "steps = 4")
    assert experiment.run(status=3) == ["train", "merge", "calibrate", "evaluate tuned"]


@pytest.mark.slow
def test_chains_thinking_and_a_sweep_with_a_rate_that_diverges(experiment, capsys):
    experiment.edit("1e-6", "1e30")
    experiment.edit("targets =", "smoke.steps = 0\nchains = { samples = 8, budget = 6 }\ntargets =")
    experiment.edit("targets =", 'calibrate = { thinking = "always", thinking_budget = 3 }\ntargets =')
    assert experiment.run()[2:4] == ["chains", "sweep learning_rate=1e+30"]
    results = experiment.results()
    assert (results["chosen_settings"], results["sweep"]["learning_rate=1e+30"]["dev"]) == ("learning_rate=0.005", None)
    assert results["tuned"]["thinking"]["escalated"] == 1
    assert "loss not finite" in (experiment.output / "report.html").read_text()

    capsys.readouterr()
    run("eval", experiment.output / "model", experiment.folder / "test.jsonl", "--json", "--no-report")
    assert json.loads(capsys.readouterr().out)["nll"] == results["tuned"]["nll"]

    experiment.edit("steps = 3", "steps = 4")
    assert experiment.run()[0] == "train"
    write_lines(experiment.folder / "train.jsonl", colours(6, 80))
    assert experiment.run()[:2] == ["chains", "sweep learning_rate=1e+30"]


@pytest.mark.slow
def test_a_pointer_head_and_a_changed_base(experiment):
    experiment.edit('"first", "second"', '"first"')
    experiment.edit("sweep =", "# sweep =")
    experiment.edit("steps = 3", 'steps = 3, objective = "pointer"')
    everything = ["probe first", "smoke", "train", "merge", "calibrate", "evaluate base", "evaluate tuned"]
    assert experiment.run() == everything
    assert (experiment.output / "model/head.pt").exists()
    shutil.copytree(experiment.folder / "second", experiment.folder / "first", dirs_exist_ok=True)
    assert experiment.run() == everything


def test_an_interrupted_stage_keeps_its_files_only_for_the_same_inputs(tmp_path):
    def killed(folder):
        folder.mkdir(exist_ok=True)
        (folder / "checkpoint").touch()
        raise KeyboardInterrupt

    def look(folder):
        return {"resumed": (folder / "checkpoint").exists()}

    with closing(Ledger(tmp_path)) as ledger:
        for before, after in ((1, 1), (2, 3)):
            with pytest.raises(KeyboardInterrupt):
                ledger.stage("train", {"rank": before}, killed)
            assert ledger.stage("train", {"rank": after}, look).result == {"resumed": before == after}
        with pytest.raises(ConfigError, match="another experiment is writing"):
            Ledger(tmp_path)
    assert [each["event"] for each in read_lines(tmp_path / "events.jsonl")][:3] == ["started", "failed", "started"]


@pytest.mark.parametrize("stage", ["train", "calibrate"])
def test_a_finished_model_outlasts_attempts_to_replace_it(tmp_path, stage):
    def work(text, folder):
        folder.mkdir(exist_ok=True)
        (folder / "weights").write_text(text)
        if text == "half":
            raise KeyboardInterrupt
        return {}

    def kept():
        return [(tmp_path / name / "weights").read_text() for name in (f"{stage}.earlier", stage)]

    with closing(Ledger(tmp_path)) as ledger:
        ledger.stage(stage, {"rank": 1}, lambda folder: work("first", folder))
        with pytest.raises(KeyboardInterrupt):
            ledger.stage(stage, {"rank": 2}, lambda folder: work("half", folder))
        ledger.stage(stage, {"rank": 3}, lambda folder: work("second", folder))
        assert kept() == ["first", "second"]
        (tmp_path / f"{stage}.json").unlink()
        ledger.stage(stage, {"rank": 3}, lambda folder: work("third", folder))
        assert kept() == ["second", "third"]


def test_nothing_starts_on_bad_data_or_in_a_folder_of_other_things(experiment):
    experiment.output.mkdir()
    (experiment.output / "notes.txt").touch()
    with pytest.raises(ConfigError, match="was not written by `stoker experiment`"):
        run("experiment", experiment.plan)
    write_lines(experiment.folder / "dev.jsonl", colours(6, 4))
    with pytest.raises(ConfigError, match="2 of the 6 lines"):
        run("experiment", experiment.plan)
    (experiment.folder / "test.jsonl").write_text("\n{oops")
    with pytest.raises(ConfigError, match=r"test.jsonl, line 2"):
        run("experiment", experiment.plan)


@pytest.mark.slow
def test_the_example_meets_its_targets(tmp_path):
    for name in ("make_data.py", "plan.toml"):
        shutil.copy(ROOT / "examples/tickets" / name, tmp_path)
    subprocess.run([sys.executable, tmp_path / "make_data.py"], check=True)
    subprocess.run([sys.executable, "-m", "stoker", "experiment", tmp_path / "plan.toml"], check=True)
    assert (tmp_path / "plan.run/report.html").read_text().count(">met<") == 3
