"""A store that Ollama itself wrote."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.checkpoint.stores.builders import state_of
from tests.process import serving
from tests.support import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")]
SYSTEM = "You are a counting machine."
MODELFILE = (
    f'FROM ./smol.gguf\nSYSTEM {SYSTEM}\nPARAMETER stop "5"\nPARAMETER temperature 0\nPARAMETER num_predict 40\n'
)


@contextmanager
def ollama(home):
    """Yields a function that runs its commands. Its store is `home / "models"`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}

    def run(*words):
        return subprocess.run(["ollama", *words], env=env, cwd=home, capture_output=True, text=True, timeout=120)

    with subprocess.Popen(["ollama", "serve"], env=env) as server:
        try:
            while run("list").returncode:
                assert server.poll() is None, "Ollama ended before it was ready"
                time.sleep(0.1)
            yield run
        finally:
            server.terminate()


def test_a_model_that_ollama_created_is_served_by_name(tmp_path, monkeypatch):
    quantize = [sys.executable, "-m", "stoker", "quantize", SMOL, "--to", "q8_0", "-o", tmp_path / "smol.gguf"]
    subprocess.run(quantize, check=True)
    (tmp_path / "Modelfile").write_text(MODELFILE)
    with ollama(tmp_path) as run:
        created = run("create", "counter:135m")
        assert created.returncode == 0, created.stderr
    (tmp_path / "smol.gguf").unlink()
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    before = state_of(tmp_path / "models")

    with serving("counter:135m", "--offline") as (url, _), httpx.Client(base_url=url, timeout=60) as http:

        def chat(*messages, **fields):
            body = {"model": "counter:135m", "messages": messages, **fields}
            reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

        question = {"role": "user", "content": "Count from 1 to 10, with commas between the numbers."}
        stopped, tokens = chat(question)
        whole, spelt_out = chat({"role": "system", "content": SYSTEM}, question, stop=["never"])
        shown = http.post("/api/show", json={"model": "counter:135m"}).json()
    assert "5" in whole
    assert (stopped.strip(), tokens) == (whole.partition("5")[0].strip(), spelt_out)
    assert shown["system"] == SYSTEM
    assert 'stop "5"' in shown["parameters"]
    assert state_of(tmp_path / "models") == before
