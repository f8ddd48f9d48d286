"""Half-written outputs, reports and JSON from release 0.1.0. See stored.py."""

import csv
import json
import os
import statistics

import pytest

from tests.decisions.evaluation.samples import read_lines, run
from tests.golden.stored import ON_CPU, assert_keeps_keys, read_json
from tests.process import serving

WEIGHTS_WRITTEN = 1_700_000_000  # an answer's key covers the model's file times, which git does not keep
COMMANDS = {
    "eval": "eval merged data/mixed.jsonl --thinking always --thinking-budget 4 --bins 4 --no-report --device cpu",
    "plan": "plan base --vram 8GiB --ram 16GiB",
    "doctor": "doctor",
    "bw": "bench bw --seconds 0 --device cpu --threads 1",
}


def resume(output, *command):
    """The whole lines stay, and the torn one goes."""
    whole, _, torn = output.read_bytes().rpartition(b"\n")
    assert torn
    for path in output.parent.glob("merged/*"):
        os.utime(path, (WEIGHTS_WRITTEN, WEIGHTS_WRITTEN))
    assert run(*command, "-o", output.name, *ON_CPU) == 0
    assert output.read_bytes().startswith(whole + b"\n")


def test_a_batch_resumes(folder):
    resume(output := folder / "batch.jsonl", "batch", "base", "data/batch.jsonl")
    results = read_lines(output)
    assert sorted(each["custom_id"] for each in results) == ["bad", "chat", "text-0", "text-1", "text-2"]
    assert_keeps_keys(results[-1], results[2])


def test_decisions_resume_as_lines(folder):
    resume(output := folder / "answers.jsonl", "decide", "merged", "data/mixed.jsonl", "--orders", 2)
    answers = read_lines(output)
    assert [(each["line"], each["id"]) for each in answers] == [(1, "n0"), (2, "n1"), (3, "n2"), (4, "n3")]
    assert_keeps_keys(answers[-1], answers[0])


def test_decisions_resume_as_rows(folder):
    resume(output := folder / "answers.csv", "decide", "merged", "data/texts.csv", "--questions", "data/questions.json")
    rows = list(csv.DictReader(output.read_text("utf-8-sig").splitlines()))
    assert [each["id"] for each in rows] == ["1", "2", "3", "4"]
    for column in ("hue.p.red", "odd.confidence", "size.score"):  # the two have the same text
        assert float(rows[2][column]) == pytest.approx(float(rows[0][column]), abs=1e-4)


@pytest.mark.parametrize("path", ["reports/speed.json", "reports/load.json"])
def test_a_benchmark_report_gives_every_median(path, capsys):
    assert run("bench", "compare", path, path) == 0
    rows = capsys.readouterr().out.splitlines()
    for case in read_json(path)["cases"]:
        for name, metric in case["metrics"].items():
            cells = case["name"], f"{name} ({metric['unit']})", f"{statistics.median(metric['rounds']):.4g}"
            assert any(all(cell in row for cell in cells) for row in rows), cells


def assert_comparable(kind, capsys):
    """With today.json. Timings are not judged."""
    today, stored = read_json("today.json"), read_json(path := f"reports/{kind}.json")
    for case in stored["cases"]:
        case["profile"] = {}  # its keys are whatever operations ran
    assert_keeps_keys(today, stored)
    capsys.readouterr()
    assert run("bench", "compare", path, "today.json", "--anyway", "--threshold", 1e12) == 0
    assert "different workloads" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_speed_report_is_a_baseline_for_todays(capsys):
    flags = ("--depth", 0, "--batch", 1, "--prefill-tokens", 8, "--decode-tokens", 2, "--rounds", 2)
    assert run("bench", "speed", "base", *flags, "-o", "today.json", *ON_CPU) == 0
    assert_comparable("speed", capsys)


@pytest.mark.slow
def test_a_load_report_is_a_baseline_for_todays(capsys):
    flags = ("--concurrency", "1,2", "--prompt-tokens", 4, "--max-tokens", 3, "--rounds", 2)
    with serving("base", *ON_CPU) as (url, _):
        assert run("bench", "load", url, *flags, "-o", "today.json") == 0
    assert_comparable("load", capsys)


@pytest.mark.parametrize("name", ["eval", "plan", "doctor", pytest.param("bw", marks=pytest.mark.slow)])
def test_json_keeps_its_keys_and_their_types(name, capsys):
    run(*COMMANDS[name].split(), "--json")  # the doctor's exit status depends on the machine
    assert_keeps_keys(json.loads(capsys.readouterr().out), read_json(f"reports/{name}.json"))
