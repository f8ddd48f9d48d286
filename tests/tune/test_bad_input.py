import json
import shutil

import pytest
import torch

from stoker.checkpoint.open import open_adapter
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.tune import errors
from stoker.tune.errors import NotFiniteError
from stoker.tune.output import Output
from stoker.tune.run import tune
from stoker.tune.schedule import Clock
from stoker.tune.settings import TuneSettings
from stoker.tune.trainer import Optimizer
from tests.tune.tasks import adapter_weights, chat_line, colour_line, colours, events, run, write_lines


@pytest.fixture(scope="module")
def finished(base, files, tmp_path_factory):
    return run(base, files[0], tmp_path_factory.mktemp("finished"), steps=1).output


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([colour_line(0), colour_line(1, label="gren"), {}], {}, "line 2: .*'gren'.*'green'.*; line 3: state"),
        ([chat_line("hi", "hello"), chat_line("hi")], {}, "line 2: there is no assistant's reply"),
        ([chat_line("hi", "hello"), colour_line(0)], {}, "line 2: messages must be"),
        (colours(2), {"objective": "joint"}, "`stoker chains` makes them"),
    ],
)
def test_data_is_checked_before_the_model_is_opened(tmp_path, lines, options, message):
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "no model", write_lines(tmp_path / "train.jsonl", lines), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_long_lines_and_overlap_are_refused_unless_asked_for(base, tmp_path, caplog):
    train = write_lines(tmp_path / "train.jsonl", [*colours(4), colour_line(4) | {"state": "x" * 500}])
    dev = write_lines(tmp_path / "dev.jsonl", colours(3, start=2))
    with pytest.raises(ConfigError, match=r"are also in .* \(line 1, 2\), .*--allow-overlap"):
        run(base, train, tmp_path / "out", dev, max_length=300)
    longer = write_lines(tmp_path / "longer.jsonl", [*colours(4), colour_line(4) | {"state": "x" * 9000}])
    with pytest.raises(ConfigError, match=r"first is line 5.*pass --max-length \d+ to leave them out"):
        run(base, longer, tmp_path / "out")
    run(base, train, tmp_path / "out", dev, steps=1, max_length=300, allow_overlap=True)
    assert "1 of 5 lines are over --max-length, 300 tokens (the first is line 5" in caplog.text
    assert f"2 of the 3 lines of {dev} are also in {train}" in caplog.text
    with pytest.raises(ConfigError, match="5 of 5 lines are over"):
        run(base, train, tmp_path / "other", max_length=10)


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights(base, files, tmp_path, monkeypatch):
    apply, steps = Optimizer.apply, iter(range(99))
    monkeypatch.setattr(Optimizer, "apply", lambda *given: apply(*given[:2], 1e30 if next(steps) == 2 else given[2]))
    with pytest.raises(NotFiniteError, match=r"after step 3; .*last-good has the adapter of step 2"):
        run(base, files[0], tmp_path, steps=9, save_every=1)
    assert len(events(tmp_path)) == 3
    assert open_adapter(str(tmp_path / "last-good")).updates
    assert max(each.abs().max() for each in adapter_weights(tmp_path / "last-good").values()) < 1
    assert torch.load(tmp_path / "checkpoint.pt")["clock"]["step"] == 2
    assert not (tmp_path / "adapter_config.json").exists()


def test_the_step_that_is_best_on_dev_is_saved(base, files, tmp_path, monkeypatch):
    apply, steps = Optimizer.apply, iter(range(99))
    monkeypatch.setattr(Optimizer, "apply", lambda *given: apply(*given[:2], 50.0 if next(steps) == 3 else given[2]))
    chats = write_lines(tmp_path / "chats.jsonl", [chat_line("aaa", "one")])
    tuned = run(base, chats, tmp_path / "out", chats, dev_passes=2, allow_overlap=True)
    assert (tuned.best_step, tuned.dev["nll"]) == (2, events(tmp_path / "out", "dev")[1]["nll"])
    assert max(each.abs().max() for each in adapter_weights(tmp_path / "out").values()) < 1


def test_a_finished_run_is_replaced_only_on_request(base, files, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "out")
    (output / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="holds a finished run"):
        run(base, files[0], output)
    run(base, write_lines(tmp_path / "chats.jsonl", [chat_line("a", "b")]), output, overwrite=True, steps=2)
    assert len(events(output)) == 2
    assert (output / "notes.txt").exists()
    assert not (output / "decisions.json").exists()


def test_a_run_does_not_resume_on_a_replaced_base(base, files, finished, tmp_path):
    output, copy = shutil.copytree(finished, tmp_path / "out"), shutil.copytree(base, tmp_path / "base")
    record = json.loads((output / "tuning.json").read_text())
    record["run"]["model"], record["result"] = str(copy), None
    (output / "tuning.json").write_text(json.dumps(record))
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    with pytest.raises(ConfigError, match="unfinished run with another base"):
        run(copy, files[0], output)


def test_a_folder_of_something_else_is_never_replaced(base, files):
    with pytest.raises(ConfigError, match="was not written by `stoker tune`"):
        run(base, files[0], base, overwrite=True)


def test_a_run_of_a_newer_version_is_refused(base, files, tmp_path):
    (tmp_path / "tuning.json").write_text(json.dumps({"version": 2, "run": {}}))
    with pytest.raises(ConfigError, match="upgrade stoker"):
        run(base, files[0], tmp_path)


def test_two_runs_cannot_share_a_folder(base, files, tmp_path):
    with Output(tmp_path, False).held(), pytest.raises(ConfigError, match="another run is writing"):
        run(base, files[0], tmp_path)


def test_an_adapter_is_no_base(files, finished, tmp_path):
    with pytest.raises(ModelError, match="stoker merge"):
        run(finished, files[0], tmp_path)


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0.0}, {"minutes": float("nan")}, {"warmup": 2}, {"epochs": 1, "steps": 1}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        TuneSettings(**options)


def test_a_missing_extra_gives_the_install_line(base, files, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: name != "peft")
    with pytest.raises(ConfigError, match=r"needs peft. Run `pip install 'stoker\[tune\]'`"):
        run(base, files[0], tmp_path)


def test_a_run_that_time_cuts_short_says_that_it_learnt_nothing(base, files, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "stoker")
    monkeypatch.setattr(Clock, "fit_to", lambda clock, _: setattr(clock, "allowed", 1e-9))
    tuned = run(base, files[0], tmp_path, steps=120, minutes=1.5, dev_share=0.25)
    assert (tuned.learnt, tuned.baseline) == (False, 1 / 3)
    assert "Ran 1 of 120 steps" in caplog.text and "where the commonest label gets 0.333" in caplog.text
    assert "this run learnt nothing" in caplog.text and "more --minutes" in caplog.text


def test_checking_many_lines_shows_progress(base, tmp_path):
    stages = []

    def progress(stage, total):
        stages.append((stage, total))
        raise KeyboardInterrupt

    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in range(3000)))
    with pytest.raises(KeyboardInterrupt):
        tune(Config(model=str(base)), path, tmp_path / "out", progress=progress)
    assert stages == [("Checking", 2700)]
