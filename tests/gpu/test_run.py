"""`make test-gpu`, rehearsed on whatever device there is."""

import json
import subprocess
import sys
import time

import pytest

from tests.gpu import run
from tests.support import ROOT


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_run_that_is_cut_short_goes_on_where_it_stopped(tmp_path):
    results = tmp_path / "results.jsonl"

    def status(only, *flags):
        command = [sys.executable, "-m", "tests.gpu.run", "--results", results, "--only", only, *flags]
        return subprocess.run(command, cwd=ROOT).returncode

    assert status("awkward_shapes.rope|timing", "--minutes", "0") == 2
    assert status("awkward_shapes.rope") == 0
    results.write_text(results.read_text() + '{"name": "cut sh')
    assert status("awkward_shapes.ro|timing") == 0
    names = [each["name"].rpartition("[")[2] for each in lines_of(results) if each["outcome"] == "passed"]
    assert len(names) == len(set(names)) == 4 + len(run.TIMINGS)
    assert all(each["figures"] for each in lines_of(results)[4:])


@pytest.mark.slow
def test_a_test_that_kills_its_process_fails_alone(tmp_path, monkeypatch):
    tests = (
        "import os\ndef test_a(device): os._exit(9)\ndef test_b(device): assert not device\ndef test_c(device): pass"
    )
    (tmp_path / "test_it.py").write_text(tests)
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(run, "ROOT", tmp_path)
    results = run.Results(tmp_path / "results.jsonl")
    with (tmp_path / "log").open("w") as log:
        run.run_tests([f"test_it.py::test_{name}" for name in "abc"], results, time.monotonic() + 300, 1, log)
    assert list(results.outcomes().values()) == ["failed", "failed", "passed"]


@pytest.mark.slow
def test_the_benchmark_of_host_time_counts_few_launches():
    table = subprocess.check_output([sys.executable, "benchmarks/host_time.py"], cwd=ROOT, text=True)
    launches = [int(line.rpartition("(")[2].rstrip(")")) for line in table.splitlines() if line.startswith("prefill")]
    assert len(launches) == 2 and max(launches) <= 10
