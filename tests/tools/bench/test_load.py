import itertools
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.tools.bench.load import Reply, summarize
from stoker.tools.bench.report import read_report
from tests.server.harness import serving

TEXT, END = {"choices": [{"delta": {"content": "a"}}]}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}
GOOD = 200, [TEXT, TEXT, END]


def load(url, tmp_path, *flags):
    saved = tmp_path / "load.json"
    small = ["--concurrency", "1,2", "--rounds", "2", "--prompt-tokens", "5", "--max-tokens", "4"]
    done = CliRunner().invoke(app, ["bench", "load", url, *small, "-o", str(saved), *flags])
    return done, read_report(saved) if saved.exists() else None


@contextmanager
def scripted_server(answer):
    """`answer(body)` gives a status and the chunks to stream."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, chunks = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_real_server_gives_a_table_a_report_and_a_plot(llm, tmp_path):
    with serving(llm) as served:
        done, report = load(served.url, tmp_path, "--plot", str(tmp_path / "load.png"))
        _, completions = load(f"{served.url}/v1/", tmp_path, "--endpoint", "completions", "--concurrency", "1")
    assert done.exit_code == 0 and "0 of 4" in done.stdout
    assert [case.details["mean_reply_tokens"] for case in report.cases] == [4, 4]
    assert completions.cases[0].details["mean_prompt_tokens"] == 5
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ((503, []), "HTTP 503"),
        ((200, [TEXT]), "no finish_reason"),
        ((200, [TEXT, {"error": {"message": "out of memory"}}]), "out of memory"),
        ((200, [TEXT, ["?"]]), "not in OpenAI's format"),
    ],
)
def test_failed_requests_are_reported_and_not_averaged_in(bad, cause, tmp_path):
    answers = itertools.cycle([GOOD, bad])
    with scripted_server(lambda _: next(answers)) as url:
        done, report = load(url, tmp_path, "--model", "m")
    assert "3 of the requests failed" in str(done.exception) and cause in done.stdout
    assert [(case.failed, case.details["mean_reply_tokens"]) for case in report.cases] == [(1, 2), (2, 2)]


def test_a_level_at_which_everything_fails_has_no_figures(tmp_path):
    answers = itertools.chain([GOOD], itertools.repeat((500, [])))
    with scripted_server(lambda _: next(answers)) as url:
        done, report = load(url, tmp_path, "--model", "m", "--plot", str(tmp_path / "load.svg"))
    assert "4 of 4" in done.stdout and not report.cases[1].metrics
    assert "4 failed" in (tmp_path / "load.svg").read_text()


def test_a_server_that_refuses_ignore_eos_is_another_workload(tmp_path):
    with scripted_server(lambda body: (400, []) if "ignore_eos" in body else GOOD) as url:
        done, report = load(url, tmp_path, "--model", "m")
    assert (done.exit_code, report.workload["ignore_eos"]) == (0, False)


def test_an_unreachable_server_leaves_no_report(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done, report = load(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path)
    assert "cannot reach" in str(done.exception) and report is None


@pytest.mark.parametrize(
    ("url", "flags", "cause"),
    [
        ("ftp://localhost", [], "not an HTTP URL"),
        ("localhost:port", [], "not a URL"),
        ("localhost", ["--concurrency", "1,0"], "whole numbers from 1"),
        ("localhost", ["--plot", "load.doc"], "must end in .png"),
        ("localhost", ["-o", "/absent/load.json"], "cannot write /absent/load.json"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(url, flags, cause, tmp_path):
    assert cause in str(load(url, tmp_path, *flags)[0].exception)


def test_the_figures_of_a_round():
    replies = [Reply([1, 2, 4], 4.5, {"completion_tokens": 5}), Reply([3, 6], 6.5)]
    case = summarize("", [(replies, 7)])
    assert {name: metric.rounds for name, metric in case.metrics.items()} == {
        "throughput": [1],
        "request_rate": [2 / 7],
        "mean_first_token": [2],
        "mean_between_tokens": [2],
        "mean_latency": [5.5],
    }
    assert (case.details["between_tokens_p50"], case.details["between_tokens_p90"]) == (2, 2.8)
