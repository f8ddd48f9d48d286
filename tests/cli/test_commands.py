import re
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import openai
import pytest

from tests.server.harness import HELLO, PATIENCE
from tests.tools.batch.samples import read_results, request_line

STOKER = [sys.executable, "-m", "stoker"]


@pytest.fixture
def model(llm):
    return [llm._model.name, "--offline", "--max-model-len", "2048"]


def run(*arguments, stdin=""):
    return subprocess.run([*STOKER, *arguments], input=stdin, capture_output=True, text=True, timeout=2 * PATIENCE)


@contextmanager
def started(*arguments, until):
    """The process, once a line of its stderr matches `until`, and that match."""
    with subprocess.Popen([*STOKER, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            seen = []
            for line in process.stderr:
                seen.append(line)
                if match := re.search(until, line):
                    break
            else:
                pytest.fail("".join(seen))
            yield process, match
        finally:
            process.kill()


def assert_fails_in_one_line(result, cause):
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("error: "), cause in line) == (1, True, True), line


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version").stdout == f"stoker {project['version']}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["chat"], "no model given"),
        (["serve", ""], "model must not be empty"),
        (["serve", "a", "--model", "b"], "two models"),
        (["serve", "--model", "/absent/model.gguf", "--port", "0"], "/absent/model.gguf"),
        (["chat", "m", "--threads", "0"], "threads must be at least 1"),
        (["chat", "m", "--chat-template", "/absent.jinja"], "cannot read /absent.jinja"),
        (["batch", "m", "/absent.jsonl", "-o", "/absent/out.jsonl"], "cannot read /absent.jsonl"),
    ],
)
def test_errors_are_one_line(arguments, cause):
    assert_fails_in_one_line(run(*arguments), cause)


def test_a_port_in_use_fails_before_the_model_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line(run("serve", "/absent", "--port", str(taken.getsockname()[1])), "already in use")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_serve_until_a_signal(model, stop):
    flags = "--port", "0", "--served-model-name", "smol", "--api-key", "key", "--no-prefix-cache"
    with (
        started("serve", *model, *flags, until=r"Ready.*(http://\S+)") as (process, ready),
        openai.OpenAI(base_url=ready[1], api_key="key", max_retries=0) as client,
    ):
        length = 20 if stop == signal.SIGTERM else 2000
        stream = client.chat.completions.create(
            model="smol", messages=HELLO, stream=True, max_tokens=length, extra_body={"ignore_eos": True}
        )
        next(stream)
        process.send_signal(stop)
        if stop == signal.SIGTERM:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        else:
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            assert caught.value.code == "engine_error"
        assert process.wait(PATIENCE) == 0
        (logged,) = process.stderr.read().splitlines()
        assert "POST /v1/chat/completions" in logged


def test_chat_keeps_the_conversation_until_cleared(model, llm):
    result = run("chat", *model, "--temperature", "0", "--max-tokens", "5", stdin="Hello\nWhy?\n/clear\n\nHello\n")
    first = llm.chat(HELLO, temperature=0, max_tokens=5).text
    history = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "Why?"}]
    second = llm.chat(history, temperature=0, max_tokens=5).text
    assert (result.returncode, result.stdout) == (0, f"{first}\n{second}\n{first}\n")


def test_a_killed_batch_resumes(model, tmp_path):
    names = [f"r{index:02}" for index in range(30)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(request_line(name, prompt=name, max_tokens=4, ignore_eos=True) for name in names))
    command = "batch", *model, str(source), "-o", str(output)
    with started(*command, "--max-num-seqs", "1", until="Answering: "):
        pass
    before = output.read_bytes()
    assert 0 < before.count(b"\n") < 30
    assert "30 succeeded and 0 failed" in run(*command).stderr
    assert output.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert sorted(result["custom_id"] for result in read_results(output)) == names


def test_a_server_imports_only_what_it_needs(published):
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "serve", published / "acme/chat", "--port=0"]
    with subprocess.Popen([*command, "--threads=1"], stderr=subprocess.PIPE, text=True) as process:
        lines = list(takewhile(lambda line: not line.startswith("Ready"), process.stderr))
        process.kill()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "uvicorn" in imported
    heavy = "matplotlib", "pydantic", "torch", "huggingface_hub", "httpx2", "rich", "stoker.cli.ctl", "stoker.tools"
    assert imported.intersection(heavy) == set()
