"""A store that Ollama itself wrote."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
import safetensors.numpy

from stoker.checkpoint.open import open_checkpoint
from stoker.models import ignored_keys
from tests.checkpoint.stores.builders import state_of
from tests.models.gguf_files import VARIANTS
from tests.process import serving
from tests.support import SMOL
from tests.tiny import random_tokens
from tests.tools.quantize.samples import our_logits, relative_error, save_wide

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


def as_published_gemma4(folder, config):
    """Beside a tower, and with the older keys for the full layers' heads."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    nested = {name.replace("model.", "model.language_model.", 1): values for name, values in weights.items()}
    safetensors.numpy.save_file(nested, folder / "model.safetensors")
    config.pop("per_layer_config", None)
    config |= {"global_head_dim": 32, "expert_intermediate_size": config.get("moe_intermediate_size")}
    return {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": config}


def as_published(folder, config):
    """With the older keys, which alone Ollama reads."""
    if config["model_type"] == "gemma4_text":
        return as_published_gemma4(folder, config)
    rope = config.pop("rope_parameters", None) or {}
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
        pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        del config["time_step_limit"]
        config = {name: each for name, each in config.items() if "E" in pattern or not re.search("expert|moe", name)}
    older = {"glm4_moe_lite": {"first_k_dense_replace": 1}, "qwen3_next": {"full_attention_interval": 4}}
    return (
        config | older.get(config["model_type"], {}) | ({"scoring_func": "sigmoid"} if "kv_lora_rank" in config else {})
    )


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with ollama(home) as run:
        yield home, run


LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [float(each) for each in range(1, 9)]}
CONVERTED = ("gemma4_text", "lfm2", "lfm2_moe", "nemotron_h", "qwen3_next", "glm4_moe_lite", "deepseek_v3", "phi3")


@pytest.mark.parametrize("case", [*CONVERTED, "gemma4_moe", "nemotron_dense", "nemotron_latent"])
def test_a_file_from_ollamas_own_converter_is_the_model(converter, case):
    (home, run), (model_type, changes) = converter, VARIANTS.get(case, (case, {}))
    if case == "phi3":  # Ollama takes rope to turn the whole head
        changes = {"partial_rotary_factor": 1.0, "num_attention_heads": 16, "rope_scaling": LONGROPE}
    save_wide(folder := home / case, model_type, **changes)
    tokens = random_tokens(100)
    expected = our_logits(folder, tokens)
    (folder / "config.json").write_text(
        json.dumps(as_published(folder, json.loads((folder / "config.json").read_text())))
    )
    (home / "Modelfile").write_text(f"FROM ./{case}\n")
    created = run("create", case)
    assert created.returncode == 0, created.stderr[-300:]
    layers = json.loads(next(home.glob(f"models/manifests/*/library/{case}/latest")).read_text())["layers"]
    path = home / "models" / "blobs" / layers[0]["digest"].replace(":", "-")
    assert ignored_keys(open_checkpoint(str(path))) == []
    assert relative_error(our_logits(path, tokens), expected) < 0.01  # it writes F16
