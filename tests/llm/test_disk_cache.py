"""The cache on disk, with real runners and servers."""

import time

import httpx
import pytest
from typer.testing import CliRunner

import stoker
from stoker.cli import app
from stoker.config import ServerConfig
from stoker.engine.cache.store import cache_folder
from stoker.llm import disk_cache
from stoker.server import startup
from stoker.server.pool import Pool
from tests.models.families import SMALL
from tests.process import serving
from tests.tiny import random_tokens, save_tiny

MODELS = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5_text", SMALL["qwen3_5_text"]),
    "windows": ("gpt_oss", SMALL["gpt_oss"] | {"sliding_window": 40}),
}
PROMPT = random_tokens(1200)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, (family, settings) in MODELS.items():
        save_tiny(folders[name], family, **settings)
    return folders


def generate(folder, **settings):
    with stoker.LLM(folder, **{"disk_cache": "1GiB", "threads": 1, "kv_cache_memory": "64MiB"} | settings) as llm:
        result = llm.generate(PROMPT, max_tokens=3, logprobs=5, seed=0)
    return result.cached_tokens, result.choices[0].logprobs


def entries():
    return [each for each in cache_folder().glob("*") if each.name != "ledger"]


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_after_a_restart_are_identical(folders, name):
    (cold, expected), (warm, logprobs) = (generate(folders[name]) for _ in range(2))
    assert (cold, warm) == (0, 1199 if name == "hybrid" else 1184)
    assert logprobs == expected


def test_on_the_torch_back_end(folders):
    (cold, expected), (warm, logprobs) = (generate(folders["hybrid"], backend="torch") for _ in range(2))
    assert (cold, warm) == (0, 1199)
    assert [each.logprob for each in logprobs] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_whatever_changes_the_bytes_is_a_miss(folders, tmp_path, monkeypatch):
    generate(folders["dense"])
    save_tiny(tmp_path / "other", rms_norm_eps=1e-3)
    assert generate(tmp_path / "other")[0] == generate(folders["dense"], quant="q8_0")[0] == 0
    assert generate(folders["dense"], max_num_batched_tokens=100)[0] == 1184
    monkeypatch.setattr(disk_cache, "arithmetic_version", lambda: "next")
    assert generate(folders["dense"])[0] == 0


def test_a_folder_that_cannot_be_made_stops_nothing(folders, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    with caplog.at_level("INFO", "stoker"):
        assert generate(folders["dense"])[0] == 0
    assert "no cache on disk" in caplog.text


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, 4 << 30), ({"api_key": "k"}, None), ({"disk_cache": 0}, 0), ({"api_key": "k", "disk_cache": 5}, 5)],
)
def test_a_server_has_it_by_default_only_with_no_key(monkeypatch, settings, size):
    assert size_served(monkeypatch, **settings) == size


def test_a_server_beyond_loopback_has_none_by_default(monkeypatch):
    monkeypatch.setattr(startup.Listener, "on_loopback", False)
    assert size_served(monkeypatch) is None


@pytest.mark.parametrize(("has_model", "size", "lines"), [(False, 1 << 20, 1), (True, 1 << 20, 1), (False, 0, 0)])
def test_one_line_at_the_start_says_where_it_is(folders, caplog, has_model, size, lines):
    caplog.set_level("INFO", "stoker")
    model = {"model": str(folders["dense"])} if has_model else {}
    Pool.open(ServerConfig(**model, disk_cache=size, threads=1)).close()
    assert caplog.text.count(f"of long prompts in {cache_folder()};") == lines


def size_served(monkeypatch, **settings):
    def stop(config, progress):
        raise InterruptedError(config.disk_cache)

    monkeypatch.setattr(Pool, "open", stop)
    monkeypatch.setattr(startup.gc, "freeze", lambda: None)
    with pytest.raises(InterruptedError) as stopped:
        startup.serve(ServerConfig(model="m", port=0, **settings))
    return stopped.value.args[0]


@pytest.mark.slow
def test_a_server_killed_while_it_writes_and_two_on_one_folder_and_a_flush(folders):
    def complete(url):
        body = {"prompt": PROMPT, "max_tokens": 3, "logprobs": 5, "seed": 0}
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]

    def wait_for(count):
        deadline = time.monotonic() + 60
        while len(entries()) < count:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    with serving(folders["dense"], "--threads=1") as (first, process):
        _, expected = complete(first)
        wait_for(3)
        process.kill()
    with (
        serving(folders["dense"], "--threads=1") as (first, _),
        serving(folders["dense"], "--threads=1") as (second, _),
    ):
        assert complete(first)[1] == expected
        wait_for(37)
        assert complete(second) == (1184, expected)
        httpx.post(f"{first}/v1/models/unload", json={"model": str(folders["dense"])})
        assert "erased the cache on disk" in CliRunner().invoke(app, ["ctl", "flush", "--url", first]).stdout
        assert not entries()
        assert complete(first) == (0, expected)
