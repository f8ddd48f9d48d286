import json
import math
import shutil
from pathlib import Path

import pytest

import stoker
from stoker.checkpoint.decision_settings import DecisionSettings, read_decision_settings
from stoker.decisions.evaluation.calibration import fit
from stoker.decisions.evaluation.report.page import write_evaluation
from stoker.decisions.evaluation.summary import summarize
from stoker.decisions.evaluation.trial import Outcome, Reading, Trial, with_options_shuffled
from stoker.decisions.labelled import read_example
from stoker.decisions.metrics import Prediction
from stoker.errors import ConfigError, StokerError
from tests.decisions.evaluation.samples import records, run
from tests.server.harness import serving

QUALITY = ("count", "accuracy", "nll", "brier", "ece", "capability")


@pytest.fixture
def evaluate(data, capsys):
    def figures(model, *flags):
        capsys.readouterr()
        assert run("eval", model, data, "--json", "--no-report", *flags) == 0
        return json.loads(capsys.readouterr().out)

    return figures


def test_a_server_gives_the_figures_of_the_local_model(tiny, evaluate):
    thinking = "--thinking", "always", "--thinking-budget", 3, "--limit", 2
    with stoker.LLM(tiny) as llm, serving(llm, api_key="key") as served:
        remote = evaluate(served.url + "/v1", "--api-key", "key", *thinking)
        with pytest.raises(StokerError, match="needs its API key"):
            evaluate(served.url)
    local = evaluate(tiny, *thinking)
    assert (local["count"], local["thinking"]["escalated"]) == (6, 1)
    assert [remote[key] for key in (*QUALITY, "thinking")] == [local[key] for key in (*QUALITY, "thinking")]


def test_another_server_is_scored_from_the_protocols_fields(other_server, evaluate):
    other_server.refusals = [429]
    summary = evaluate(other_server.url, "--api-key", "key")
    assert summary["accuracy"] == (2 + 3 + 2) / 18
    assert summary["by_question"]["odd"]["nll"] == pytest.approx(-math.log(0.9 * 0.1) / 2)
    assert (summary["model"], summary["uncalibrated"], summary["thinking"]) == ("other", None, None)
    assert [(each["line"], each["label"]) for each in summary["mistakes"][:3]] == [
        (1, "false"),
        (3, "false"),
        (5, "false"),
    ]
    path, key, body = other_server.seen[0]
    assert (path, key, set(body)) == ("/v1/systemone", "Bearer key", {"model", "state", "questions"})
    assert "label" not in json.dumps(body)

    other_server.refusals = [400]
    with pytest.raises(ConfigError, match=r"line 1: .* HTTP 400"):
        evaluate(other_server.url, "--concurrency", 1)


def test_the_report_stands_alone_and_escapes_the_data(other_server, data, capsys):
    run("eval", other_server.url, data)
    assert "0.389" in capsys.readouterr().out
    page = Path("data.report.html").read_text()
    assert "<svg" in page
    assert "&lt;b&gt;74&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "src=" not in page


def test_calibration_is_loaded_and_one_run_shows_before_and_after(tiny, data, evaluate):
    before = evaluate(tiny)
    run("calibrate", tiny, data, "-o", "fit.json")
    after = evaluate(tiny, "--decisions", "fit.json")
    assert after["nll"] < before["nll"]
    for key in ("accuracy", "nll", "ece"):
        assert after["uncalibrated"][key] == pytest.approx(before[key])

    run("calibrate", tiny, data, "-o", "again.json", "--decisions", "fit.json")
    first, again = (read_decision_settings(Path(name)).temperatures for name in ("fit.json", "again.json"))
    assert again == pytest.approx(first, rel=1e-3)
    with pytest.raises(ConfigError, match="cannot be read as decision settings"):
        run("calibrate", tiny, data, "-o", data)


def test_the_threshold_escalates_what_thinking_mends(tmp_path):
    def outcome(direct, thought):
        readings = (Reading(Prediction("noul", (1 - p, p), 1), 1.0) for p in (direct, thought))
        return Outcome(read_example(1, records(2)[1]), "odd", *readings, thinking_tokens=10)

    outcomes = [outcome(0.45, 0.9)] * 10 + [outcome(0.95, 0.9)] * 25 + [outcome(0.95, 0.1)] * 5
    trial = Trial("model", "data", outcomes, [1.0], 1.0, 1)
    always = summarize(trial)["thinking"]
    assert (always["direct_accuracy"], always["agreement"], always["mean_tokens"]) == (0.75, 25 / 40, 10)
    assert always["curve"][5] == {"escalated": 0.25, "accuracy": 1}

    fitted = fit(DecisionSettings(thinking="auto"), trial)
    summary = summarize(fitted.trial)
    assert (summary["accuracy"], summary["thinking"]["escalated"]) == (1, 0.25)
    assert fitted.settings.thinking_temperatures.keys() == {"noul"}
    write_evaluation(tmp_path / "page.html", summary)
    assert "Share escalated, least confident first" in (tmp_path / "page.html").read_text()


def test_shuffling_moves_the_label_with_its_option():
    examples = [read_example(1, each) for each in records(9)]
    shuffled = with_options_shuffled(examples)

    def named(example):
        return {id: example.request.questions[id].keys[gold.label] for id, gold in example.golds.items()}

    assert list(map(named, shuffled)) == list(map(named, examples))
    assert len({each.request.questions["colour"].keys for each in shuffled}) > 2
    assert {each.request.questions["size"] for each in shuffled} == {examples[0].request.questions["size"]}


def test_a_gguf_file_keeps_the_settings_of_its_folder(tiny, data, evaluate, caplog):
    folder = shutil.copytree(tiny, "tuned")
    Path(folder, "decisions.json").write_text('{"version": 1, "layout": "question_first", "temperatures": {"noul": 3}}')
    run("quantize", folder, "--to", "q8_0", "-o", "first.gguf")
    run("quantize", "first.gguf", "--to", "q8_0", "-o", "second.gguf")
    expected = evaluate("first.gguf", "--decisions", "tuned/decisions.json")["nll"]
    assert evaluate("first.gguf")["nll"] == evaluate("second.gguf")["nll"] == expected

    Path("plain.json").write_text('{"version": 1}')
    assert evaluate("first.gguf", "--decisions", "plain.json")["nll"] != expected
    assert "was tuned for question_first" in caplog.text
    with pytest.raises(ConfigError, match="is MODEL the one that you tuned"):
        run("calibrate", tiny, data, "-o", "tuned/decisions.json")


def test_flags_that_would_mislead_or_destroy_are_refused(tiny, data):
    Path("notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="is not an HTML file"):
        run("eval", tiny, data, "--report", "notes.txt")
    with pytest.raises(ConfigError, match="does not apply to the --lora a"):
        run("eval", tiny, data, "--lora", "a=adapter", "--decisions", "fit.json")
