"""Each way of installing, into a new environment outside the checkout. Only what is committed is built."""

import json
import os
import re
import subprocess
import sys
import venv

import httpx
import pytest

from tests.process import serving
from tests.support import ROOT, SMOL
from tests.tiny import save_tiny
from tests.tools.quantize.samples import save_wide

pytestmark = pytest.mark.release


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    run("git", "clone", "--quiet", ROOT, folder := tmp_path_factory.mktemp("clone"))
    return folder


@pytest.fixture(scope="module")
def sdist(clone):
    run(sys.executable, "-m", "build", "--sdist", clone)
    return next(clone.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(clone):
    run(sys.executable, "-m", "build", "--wheel", clone, env=os.environ | {"STOKER_KERNELS": "all"})
    return next(clone.glob("dist/*.whl"))


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_a_new_environment_serves(request, source, clone, tmp_path, monkeypatch):
    target = f"git+{clone.as_uri()}" if source == "git" else request.getfixturevalue(source)
    save_tiny(tmp_path / "model")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        monkeypatch.setenv("PATH", str(programs))  # so there is no compiler
    run(programs / "pip", "install", "--quiet", target)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    with serving("model", python=programs / "python") as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        body = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "regex": "[ab]{4}"}
        reply = http.post("/v1/chat/completions", json=body).json()
        assert re.fullmatch("[ab]{4}", reply["choices"][0]["message"]["content"])
        assert "<title>" in http.get("/").text
        for asset in os.listdir(clone / "src/stoker/server/page/assets"):
            assert http.get(f"/assets/{asset}").is_success, asset

    [installed] = tmp_path.glob("env/lib/*/site-packages/stoker")
    files = run("git", "ls-files", cwd=clone / "src/stoker", capture_output=True, text=True, env={}).stdout.split()
    assert [name for name in files if not (installed / name).exists()] == []

    chat = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]}'
    (tmp_path / "train.jsonl").write_text(chat)
    for extra, arguments in {
        "tune": "tune model train.jsonl -o out",
        "fleet": "fleet serve --port 0",
        "ray": "serve model --port 0 --replicas 2",
        "gpu": "serve model --port 0 --backend torch",
    }.items():
        result = subprocess.run([programs / "stoker", *arguments.split()], capture_output=True, text=True)
        assert result.returncode == 1 and f"pip install 'stoker[{extra}]'" in result.stderr, result.stderr


@pytest.mark.parametrize("installer", ["uv tool", "pipx"])
def test_a_tool_installer_puts_a_command_on_the_path(installer, clone, tmp_path, monkeypatch):
    save_tiny(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    places = {"UV_TOOL_DIR": "tools", "PIPX_HOME": "tools", "UV_TOOL_BIN_DIR": "bin", "PIPX_BIN_DIR": "bin"}
    for variable, folder in (places | {"PIPX_MAN_DIR": "man", "XDG_CACHE_HOME": "cache"}).items():
        monkeypatch.setenv(variable, str(tmp_path / folder))
    run(sys.executable, "-m", *installer.split(), "install", "--python", sys.executable, f"git+{clone.as_uri()}")

    def stoker(*words, **options):
        return run(tmp_path / "bin" / "stoker", *words, stdout=subprocess.PIPE, text=True, **options).stdout

    assert stoker("run", "model", "--threads", "1", "--max-tokens", "4", input="Hi").endswith("\n")
    assert stoker("list").startswith("NAME")
    python = re.search(r'ExecStart="(.*?)"', stoker("service"))[1]
    assert python.startswith(str(tmp_path / "tools"))
    with serving("model", python=python) as (url, _):
        assert "model" in stoker("ps", "--url", url)


def test_the_lowest_versions_of_the_dependencies_work(wheel, clone, tmp_path, monkeypatch):
    save_wide(tmp_path / "model")
    venv.create(tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", programs / "python"]
    run(*install, "--resolution", "lowest-direct", "--requirement", clone / "pyproject.toml", wheel)

    (tmp_path / "text.txt").write_text("J'ai été très déçu. " * 60, "utf-16")
    for target in ("nvfp4", "q4_k"):
        run(programs / "stoker", "quantize", "model", "--to", target, "-o", f"{target}.gguf")
    run(programs / "stoker", "bench", "quality", "nvfp4.gguf", "--text", "text.txt", "--chunks", "1")

    line = {"state": "Hi", "questions": {"polite": {"type": "noul", "instructions": "Polite?", "label": True}}}
    (tmp_path / "dev.jsonl").write_text(json.dumps(line))
    run(programs / "stoker", "eval", "q4_k.gguf", "dev.jsonl", "--report", "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text()
    run(programs / "stoker", "plan", SMOL)
    run(programs / "stoker", "serve", "--help")

    only = {"type": "integer", "multipleOf": 5, "minimum": -9, "maximum": -1}
    choice = {"type": "object", "properties": {"a": only}, "required": ["a"], "additionalProperties": False}
    constraints = {
        "[ab]{4}": {"regex": "[ab]{4}"},
        r'\s*\{\s*"a"\s*:\s*-5\s*\}\s*': {
            "response_format": {"type": "json_schema", "json_schema": {"name": "choice", "schema": choice}}
        },
    }
    with (
        serving("q4_k.gguf", python=programs / "python") as (url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        chat = {"model": "q4_k.gguf", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 0}
        for pattern, constraint in constraints.items():
            reply = http.post("/v1/chat/completions", json=chat | constraint).raise_for_status().json()
            assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])
        assert http.post("/v1/chat/completions", json=chat | {"stream": True}).text.endswith("data: [DONE]\n\n")
        vectors = http.post("/v1/embeddings", json={"model": "q4_k.gguf", "input": "Hi"}).raise_for_status().json()
        assert len(vectors["data"][0]["embedding"]) == 256
        assert http.get("/metrics").is_success
