"""The commands as a user runs them, where PyTorch cannot be imported."""

import signal
import subprocess
import sys
import time

import pytest

from tests.decisions.evaluation.samples import read_lines, records, write_lines

pytestmark = pytest.mark.slow

STOKER = sys.executable, "-c", "import sys; sys.modules['torch'] = None; from stoker.cli import main; main()"


def test_decide_resumes_after_ctrl_c_and_after_a_kill(tiny, tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", records(60)), tmp_path / "out.jsonl"
    command = [*STOKER, "decide", tiny, source, "-o", output, "--concurrency", "2", "--threads", "1"]
    output.touch()
    for stop in (signal.SIGINT, signal.SIGKILL):
        size = output.stat().st_size
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while output.stat().st_size <= size and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=120)[1]
    subprocess.run(command, check=True)
    assert [each["line"] for each in read_lines(output)] == list(range(1, 61))


def test_calibrate_with_thinking_and_then_eval(tiny, data):
    thinking = "--thinking", "auto", "--thinking-budget", "4"
    subprocess.run([*STOKER, "calibrate", tiny, data, "-o", "fit.json", *thinking], check=True)
    subprocess.run([*STOKER, "eval", tiny, data, "--decisions", "fit.json", "--thinking", "always"], check=True)
    page = data.with_name("data.report.html").read_text()
    assert "ECE before calibration" in page
    assert "Agreement with thinking" in page
