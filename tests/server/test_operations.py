import json
import logging
import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import stoker
from stoker.cli import app
from stoker.engine.request import Delta, Failed, Prefilled
from stoker.errors import StokerError
from tests.server.harness import NAME, PATIENCE, error_of, serving
from tests.tiny import save_tiny

SECRET = "a secret prompt, which is for nobody but the model to read"
KEY = {"x-api-key": "key"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture
def tiny(folder):
    with stoker.LLM(str(folder)) as llm:
        yield llm


def complete(served, **fields):
    body = {"prompt": SECRET, "max_tokens": 4, "ignore_eos": True} | fields
    return served.http.post("/v1/completions", json=body, headers=KEY)


def cached_tokens(served):
    return complete(served).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def stats_after(served, requests):
    """A request is recorded just after its last byte."""
    deadline = time.monotonic() + PATIENCE
    while (stats := served.http.get("/v1/stats", headers=KEY).json())["requests"] < requests:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return stats


def test_metrics_agree_with_usage(tiny):
    with serving(tiny) as served:
        usages = [complete(served).json()["usage"] for _ in range(2)]
        complete(served, temperature=-1)
        served.http.get("/nothing")
        stats_after(served, 4)
        families = list(text_string_to_metric_families(served.http.get("/metrics").text))
    values = {
        (each.name, *(each.labels[label] for label in sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }
    assert values["stoker_prompt_tokens_total", NAME] == 2 * len(SECRET)
    assert values["stoker_cached_tokens_total", NAME] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert values["stoker_generated_tokens_total", NAME] == 8
    assert values["stoker_requests_total", NAME, "/v1/completions", "200"] == 2
    assert values["stoker_requests_total", NAME, "/v1/completions", "400"] == 1
    assert values["stoker_requests_total", "", "", "404"] == 1
    assert values["stoker_time_to_first_token_seconds_bucket", "+Inf", NAME] == 2
    assert 0 < values["stoker_prefill_seconds_sum", NAME] < values["stoker_request_seconds_sum", NAME]
    assert (values["stoker_model_loaded", NAME], values["stoker_sequences_running", NAME]) == (1, 0)


@pytest.mark.parametrize(
    ("ending", "status", "tail"),
    [
        ([Delta(0, 7, "c", None, "length", decode_seconds=0.5)], 200, "decode 3 in 0.50 s, 4.0 tokens/s | length"),
        ([Failed("a step failed")], 503, "decode 2 in 0.20 s, 5.0 tokens/s"),
        ([], 499, "decode 2 in 0.20 s, 5.0 tokens/s | the client left"),
    ],
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_log_line_has_the_engines_times(tiny, caplog, stream, ending, status, tail):
    caplog.set_level(logging.INFO, "stoker")
    begun = (
        Prefilled(8, queued_seconds=1, prefill_seconds=2),
        Delta(0, 5, "a"),
        Delta(0, 6, "b", decode_seconds=0.2),
    )
    with serving(tiny, stalled=True) as served:
        with closing(HTTPConnection("127.0.0.1", served.port, timeout=PATIENCE)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": SECRET, "stream": stream}))
            _, sink = served.engine.submitted.get(timeout=PATIENCE)
            for event in (*begun, *ending):
                sink(event)
            if ending:
                connection.getresponse().read()
        stats = stats_after(served, 1)
    (line,) = (each for each in caplog.messages if each.startswith("POST"))
    expected = (
        f"POST /v1/completions {status} | {NAME} | queue 1.00 s | prefill {len(SECRET)} (8 cached) in 2.00 s | {tail}"
    )
    assert re.sub(r" in [\d.]+ s", "", line, count=1) == expected
    assert (stats["recent"][0]["status"], stats["failures"]) == (status, status == 503)
    assert "secret" not in caplog.text + json.dumps(stats)


def test_refusals_are_logged_on_one_line_unless_logging_is_off(tiny, caplog):
    caplog.set_level(logging.INFO, "stoker")
    for logged in (False, True):
        with serving(tiny, api_key="key", log_requests=logged) as served:
            served.http.get("/two%0Alines?key=secret")
    assert [each.partition(" in ")[0] for each in caplog.messages if "GET" in each] == ["GET /two%0Alines 401"]


def test_json_logs(folder):
    command = [sys.executable, "-m", "stoker", "serve", str(folder), "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = map(json.loads, server.stderr)
            url = next(line for line in lines if line["message"].startswith("Ready"))["message"].split()[-1]
            reply = httpx.post(f"{url}/completions", json={"prompt": SECRET}, timeout=PATIENCE, trust_env=False).json()
            line = next(lines)
        finally:
            server.terminate()
    assert (line["level"], line["status"], line["prompt_tokens"]) == ("info", 200, len(SECRET))
    assert reply["id"].endswith(line["id"])
    assert 0 < line["prefill_seconds"] + line["decode_seconds"] < line["seconds"]


def test_starting_does_not_import_prometheus():
    code = "import sys, stoker.server.web; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("path", ["/v1/cache/flush", "/v1/models/load", "/v1/models/unload"])
def test_only_the_servers_own_page_may_control_it(tiny, path):
    with serving(tiny, cors=("*",), api_key="key") as served:

        def status(headers):
            return served.http.post(path, json={"model": NAME}, headers=headers).status_code

        assert [status(KEY | {"origin": origin}) for origin in ("https://site.example", "null")] == [403, 403]
        assert (status({}), served.pool.entries[0].state) == (401, "loaded")
        assert status(KEY | {"origin": served.url}) == 200


def test_ctl(tiny):
    with serving(tiny, api_key="key", alias=("*",)) as served:

        def run(*arguments, key="key"):
            environment = {"STOKER_API_KEY": key}
            arguments = ["ctl", *arguments, "--url", f"{served.url}/v1/"]
            return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False).stdout

        assert [cached_tokens(served) > 0 for _ in range(2)] == [False, True]
        assert run("flush") == f"Flushed {NAME}\n"
        assert cached_tokens(served) == 0
        assert re.search(rf"{NAME} +0 +0 +{3 * len(SECRET)} +33% +12 ", run("stats"))
        assert run("unload", NAME) == f"Unloaded {NAME}\n"
        assert re.search(rf"{NAME} +unloaded +2048", run("models"))
        assert json.loads(run("load", NAME, "--json"))["state"] == "loaded"
        with pytest.raises(StokerError, match="'typo' does not exist"):
            run("unload", "typo")
        with pytest.raises(StokerError, match="needs its API key"):
            run("stats", key="wrong")
        assert error_of(served.http.post("/v1/models/load", headers=KEY), 400)["param"] == "model"
        served.pool.close()


def test_ctl_without_a_server():
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        for url, cause in ((f"127.0.0.1:{unopened.getsockname()[1]}", "cannot reach"), ("ftp://x", "--url must be")):
            with pytest.raises(StokerError, match=cause):
                CliRunner().invoke(app, ["ctl", "stats", "--url", url], catch_exceptions=False)


def test_probes(http, llm):
    props = http.get("/props").json()
    assert props == http.get("/v1/props", params={"model": NAME}).json()
    assert props["default_generation_settings"]["n_ctx"] == llm.max_model_len
    assert (props["model_alias"], "<|im_start|>" in props["chat_template"]) == (NAME, True)
    assert error_of(http.get("/props?model=other"), 404)
    assert http.get("/version").json() == {"version": stoker.__version__}

    (card,) = http.get("/api/v1/models").json()["models"]
    assert (card["key"], card["architecture"], card["params_string"]) == (NAME, "llama", "135M")
    assert card["quantization"] == {"name": "BF16", "bits_per_weight": 16}
    assert card["loaded_instances"][0]["config"]["context_length"] == llm.max_model_len


def test_the_page_needs_no_key_and_serves_only_its_own_files(tiny):
    with serving(tiny, api_key="key") as served:
        page = served.http.get("/")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert {served.http.get(path).status_code for path in re.findall(r'(?:href|src)="(.*?)"', page.text)} == {200}
        for path in ("/assets/absent.js", "/assets/..%2F__init__.py"):
            assert served.http.get(path, headers=KEY).status_code == 404
        assert {served.http.get(path).status_code for path in ("/v1/stats", "/metrics", "/props")} == {401}
