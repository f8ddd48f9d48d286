import csv
import json
import logging
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import stoker
from stoker.errors import ConfigError, ModelError
from stoker.tune.encoder.linear import regress
from tests.checkpoint.mock_hub import mock_hub
from tests.decisions.evaluation.samples import run
from tests.server.harness import serving
from tests.tune.encoder.tickets import WORDS, save_encoder, write_tickets

TEAM = {"type": "choice", "criteria": dict.fromkeys(WORDS)}
BOTH = "--label-column", "team", "--label-column", "asks"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return write_tickets(tmp_path_factory.mktemp("tickets") / "train.csv", 240)


@pytest.fixture(scope="module")
def tuned(encoder, train):
    """In a process that cannot import PyTorch."""
    program = "import sys; sys.modules['torch'] = None; from stoker.cli import main; main()"
    command = ["tune", encoder, train, *BOTH, "--dev-share", "0.25", "--threads", "1", "-o", train.with_name("tuned")]
    done = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    assert "On 60 held-out lines: accuracy 0.417 before and 1.000 after, where the commonest" in done.stderr, (
        done.stderr
    )
    return train.with_name("tuned")


@pytest.fixture(autouse=True)
def quietly(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("STOKER_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "stoker")


def evaluate(capsys, *arguments):
    capsys.readouterr()
    run("eval", *arguments, "--json", "--no-report")
    return json.loads(capsys.readouterr().out)


def test_the_fit_is_that_of_scikit_learn():
    random = np.random.default_rng(0)
    features = random.standard_normal((300, 8), np.float32)
    labels = (features[:, :3] + random.standard_normal((300, 3))).argmax(1)
    ours = regress(features, np.eye(3, dtype=np.float32)[labels], 2.0, np.zeros((3, 8), np.float32))
    theirs = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(ours, theirs.coef_, atol=5e-3)


def test_it_is_evaluated_on_its_own_questions_as_a_folder_a_file_and_a_server(tuned, tmp_path, capsys):
    test = write_tickets(tmp_path / "test.csv", 30, start=240)
    local = evaluate(capsys, tuned, test)
    assert (local["accuracy"], list(local["by_question"])) == (1, ["team", "asks"])
    run("quantize", tuned, "--to", "f16", "-o", "first.gguf")
    run("quantize", "first.gguf", "--to", "q8_0", "-o", "second.gguf")
    assert evaluate(capsys, "second.gguf", test)["nll"] == pytest.approx(local["nll"], abs=0.01)
    with stoker.LLM(tuned) as llm, serving(llm) as served:
        assert evaluate(capsys, served.url, test)["nll"] == local["nll"]


def test_options_may_come_in_any_order_but_other_questions_are_refused(tuned):
    backwards = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(reversed(WORDS))}
    with stoker.LLM(tuned) as llm:
        first, second = (llm.decide("cat " * 8, {"team": each})["answers"]["team"] for each in (TEAM, backwards))
        assert first["choice"] == "delivery" and first["probabilities"] == pytest.approx(second["probabilities"])
        with pytest.raises(stoker.RequestError, match=r"not tuned on the question 'mood'.*only 'team'.*'asks'"):
            llm.decide("cat", {"mood": TEAM})
        with pytest.raises(stoker.RequestError, match="among exactly: billing, delivery, other"):
            llm.decide("cat", {"team": TEAM | {"criteria": {"billing": None, "other": None}}})
        with pytest.raises(stoker.RequestError, match="cannot think"):
            llm.decide("cat", {"team": TEAM}, thinking="always")


def test_a_long_state_is_read_whole(tuned):
    with stoker.LLM(tuned) as llm:
        response = llm.decide("the " * 100 + "cat " * 900, {"team": TEAM})
        assert response["answers"]["team"]["choice"] == "delivery" and response["usage"]["input_tokens"] > 1000
        with pytest.raises(stoker.RequestError, match="too long, even in 128 parts"):
            llm.decide("cat " * 20_000, {"team": TEAM})


def test_a_target_is_fitted_on_unseen_rows_and_marks_the_rest_for_review(tuned, train, tmp_path, caplog, capsys):
    model = shutil.copytree(tuned, tmp_path / "model")
    run("calibrate", model, train, "--target-accuracy", 0.98, "-o", model / "decisions.json")
    assert "was tuned on 180 of the 240 lines" in caplog.text and "a question needs 149" in caplog.text
    assert re.search(r"team \(60 lines, \d+ wrong\)", caplog.text)
    assert evaluate(capsys, model, train, "--limit", 9)["trusted"] == {"share": 0, "accuracy": None}
    run("calibrate", model, train, "--target-accuracy", 0.9, "-o", model / "decisions.json")
    assert evaluate(capsys, model, train, "--limit", 9)["trusted"] == {"share": 1, "accuracy": 1}

    fitted = json.loads((model / "decisions.json").read_text())
    fitted["target"]["thresholds"]["team"] = 0.9
    (model / "decisions.json").write_text(json.dumps(fitted))
    (tmp_path / "new.csv").write_text(f"id;text\n1;{'cat ' * 8}7\n2;\n3;{'the cat ! ' * 3}\n")
    run("decide", model, "new.csv", "-o", "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines(), delimiter=";"))
    assert [(each["team.review"], each["asks.review"]) for each in rows] == [
        ("false",) * 2,
        ("true",) * 2,
        ("true", "false"),
    ]
    with stoker.LLM(model) as llm:
        assert llm.decide("cat " * 8, {"team": TEAM}, orders=2)["answers"]["team"]["review"]


@pytest.mark.parametrize("form", ["second.gguf", "files:Q8_0", "org/folder", "org/files", "again"])
def test_training_rows_are_left_out_in_every_form_of_the_model(tuned, train, tmp_path, monkeypatch, caplog, form):
    (tmp_path / "files").mkdir()
    run("quantize", tuned, "--to", "q8_0", "-o", "files/model-Q8_0.gguf")
    run("quantize", "files/model-Q8_0.gguf", "--to", "q8_0", "-o", "second.gguf")
    if form == "again":
        run("tune", tuned, write_tickets(tmp_path / "more.csv", 30, start=240), *BOTH, "-o", form)
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("org/folder", tuned)
        hub.publish("org/files", tmp_path / "files")
        run("calibrate", form, train, "--limit", 9, "-o", "fit.json")
    assert "was tuned on 180 of the 240 lines" in caplog.text


def test_the_report_lists_wrong_labels_and_confused_pairs(tuned, tmp_path, capsys):
    test = write_tickets(tmp_path / "test.csv", 12, start=240)
    test.write_text(test.read_text().replace("241;delivery", "241;billing").replace("243;billing", "243;delivery"))
    summary = evaluate(capsys, tuned, test)
    assert sorted(each["line"] for each in summary["mistakes"]) == [3, 5]
    assert summary["confusions"] == [{"question": "team", "options": ["billing", "delivery"], "count": 2}]
    run("calibrate", tuned, test, "-o", "fit.json", "--report", "fit.html")
    printed, first = capsys.readouterr().out, summary["mistakes"][0]
    assert "2: 'billing' and 'delivery'" in printed
    assert re.search(rf"line {first['line']}, 'team': .* for '{first['state'][:20]}", printed)
    assert "Most confused pairs" in (tmp_path / "fit.html").read_text()


def test_labels_that_mean_nothing_teach_nothing(encoder, tmp_path, caplog):
    run("tune", encoder, write_tickets(tmp_path / "a.csv", 150, shuffled=True), "--label-column", "team", "-o", "out")
    assert "this run learnt nothing" in caplog.text
    assert json.loads((tmp_path / "out" / "tuning.json").read_text())["result"]["learnt"] is False


def test_the_encoder_can_be_tuned_too_and_another_run_replaces_it_whole(encoder, base, train, tmp_path, capsys):
    run("tune", encoder, train, *BOTH, "--tune-encoder", "--steps", 4, "-o", "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() != (encoder / "model.safetensors").read_bytes()
    assert evaluate(capsys, "out", write_tickets(tmp_path / "test.csv", 12, start=240))["accuracy"] == 1
    run("tune", base, "test.csv", "--label-column", "team", "--steps", 1, "-o", "out", "--overwrite")
    assert list(evaluate(capsys, "out", train, "--limit", 2)["by_question"]) == ["team"]
    assert not (tmp_path / "out/model.safetensors").exists()


def test_what_cannot_apply_is_refused(encoder, base, tuned, train, tmp_path):
    for flags, problem in (
        (("--rank", 4), "--rank applies to language models"),
        (("--epochs", 1), "only with --tune-enc"),
    ):
        with pytest.raises(ConfigError, match=problem):
            run("tune", encoder, train, *BOTH, *flags, "-o", "out")
    with pytest.raises(ConfigError, match="is a language model"):
        run("tune", base, train, *BOTH, "--tune-encoder", "-o", "out")
    with pytest.raises(ConfigError, match="is the model to be tuned"):
        run("tune", tuned, train, *BOTH, "-o", tuned, "--overwrite")
    heads = shutil.copytree(tuned, tmp_path / "copy") / "question_heads.json"
    heads.write_text(heads.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(ModelError, match="upgrade stoker"):
        stoker.LLM(heads.parent)


@pytest.mark.parametrize("with_language_model", [False, True])
def test_an_experiment_compares_it_with_a_language_model(encoder, base, tmp_path, with_language_model):
    write_tickets(tmp_path / "train.csv", 60)
    write_tickets(tmp_path / "test.csv", 6, start=60)
    models = [str(encoder), str(base)][: 1 + with_language_model]
    (tmp_path / "plan.toml").write_text(
        f"models = {json.dumps(models)}\n"
        'data = { train = "train.csv", test = "test.csv", label_column = "team" }\n'
        "smoke = { steps = 0 }\ntargets = { accuracy = { at_least = 1 } }\n"
        f"train = {{ {'steps = 1, dev_passes = 1' * with_language_model} }}"
    )
    assert run("experiment", "plan.toml") == 0
    results = json.loads((tmp_path / "plan.run/results.json").read_text())
    assert (results["chosen_base"], list(results["compared"])) == (str(encoder), models * with_language_model)
    assert (tmp_path / "plan.run/model/question_heads.json").exists()
