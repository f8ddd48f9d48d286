import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
import pytest

from stoker.config import ServerConfig, resolve
from stoker.errors import ConfigError, ModelError
from stoker.llm.bundle import open_bundle
from stoker.planning.hardware import Hardware
from stoker.planning.sharing import share_out
from stoker.server.pool import Pool
from tests import process
from tests.encoders import save_embedder
from tests.fleet.services import wait_for
from tests.server.harness import PATIENCE, error_of, serving_pool
from tests.tiny import oracle_logprobs, random_tokens, save_tiny

MIB = 1 << 20
MACHINE = Hardware(16 << 30, 16 << 30, 2)
PROMPT = random_tokens(200)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: the folder, and what transformers makes of PROMPT."""
    found = {}
    for name, kind in (("a", "llama"), ("b", "qwen2")):
        folder = tmp_path_factory.mktemp(name)
        found[name] = folder, oracle_logprobs(save_tiny(folder, kind), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    return found


def config_of(models, **settings):
    named = {"model": str(models["a"][0]), "served_model_name": "a", "extra_model": (f"b={models['b'][0]}",)}
    return ServerConfig(**named | {"kv_cache_dtype": "f32", "threads": 2} | settings)


def shares_of(configs, budget):
    return share_out([open_bundle(each).outline for each in configs], MACHINE, budget)


def room_for_one(config):
    shares = shares_of(replace(config, kv_cache_memory=4 * MIB).each_model(), None)
    return max(share.total for share in shares)


@contextmanager
def served_from(config):
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served:
        yield served


def ask(served, name):
    body = {"model": name, "prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 20, "temperature": 0}
    return served.http.post("/v1/completions", json=body | {"ignore_eos": True})


@pytest.mark.parametrize("crowded", [False, True], ids=["together", "in turns"])
def test_concurrent_requests_get_their_own_models_answer(models, crowded):
    config = config_of(models, memory_budget=room_for_one(config_of(models)) if crowded else None)
    with served_from(config) as served, ThreadPoolExecutor(6) as threads:
        assert [(card.id, card.max_model_len) for card in served.client.models.list()] == [("a", 2048), ("b", 2048)]
        assert [entry.state for entry in served.pool.entries] == ["loaded", "unloaded"]
        alone = {name: ask(served, name).json()["choices"][0] for name in "ab"}
        for name, choice in alone.items():
            assert choice["logprobs"]["token_logprobs"][1 : len(PROMPT)] == pytest.approx(models[name][1], abs=1e-4)
        names = "ab" * 6
        replies = threads.map(lambda name: ask(served, name).json()["choices"][0], names)
        assert list(replies) == [alone[name] for name in names]
        assert sum(entry.state == "loaded" for entry in served.pool.entries) == (1 if crowded else 2)


def test_a_stream_to_an_unloaded_model_still_gets_a_clean_400(models):
    with served_from(config_of(models, alias=("gpt-*=b",))) as served:
        reply = served.http.post("/v1/completions", json={"model": "gpt-5", "prompt": [1] * 3000, "stream": True})
        assert error_of(reply, 400)["code"] == "context_length_exceeded"
        assert served.pool.entries[1].state == "loaded"


def test_a_model_that_breaks_after_the_start_fails_alone(models, tmp_path):
    folder = shutil.copytree(models["b"][0], tmp_path / "b")
    with served_from(config_of(models, extra_model=(f"b={folder}",))) as served:
        (folder / "model.safetensors").write_bytes(b"")
        error = error_of(ask(served, "b"), 500)
        assert (error["code"], "model.safetensors" in error["message"]) == ("model_load_failed", True)
        assert (ask(served, "a").status_code, served.http.get("/health").status_code) == (200, 200)
        assert [each["name"] for each in served.http.get("/api/tags").json()["models"]] == ["a"]


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"extra_model": ("/absent/typo",)}, ModelError, "/absent/typo"),
        ({"extra_model": ("a=/other",)}, ConfigError, "'a' is given to two models"),
        ({"extra_model": ("b=",)}, ConfigError, "NAME=PATH"),
        ({"alias": ("gpt-*=c",)}, ConfigError, "NAME among a, b"),
        ({"memory_budget": 1000}, ConfigError, "a, within a --memory-budget of 1 KiB: .* needs"),
        ({"memory_budget": 1 << 60}, ConfigError, "memory_budget is more than"),
        ({"max_model_len": 4096, "extra_model": ()}, ConfigError, "4096, but the model's own context"),
    ],
)
def test_mistakes_are_found_at_the_start(models, settings, kind, cause):
    with pytest.raises(kind, match=cause):
        Pool.open(config_of(models, **settings))


def test_caches_shrink_before_a_model_is_unloaded(models):
    shares = shares_of(config_of(models, kv_cache_memory=4 * MIB).each_model(), None)
    budget = sum(each.total - each.elastic for each in shares) + 2 * MIB
    with served_from(config_of(models, memory_budget=budget)) as served:
        entries = served.pool.entries
        assert sum(each.reserved for each in entries) > budget
        for seed in range(24):
            body = {"model": "ab"[seed % 2], "prompt": random_tokens(300, seed), "max_tokens": 1}
            served.http.post("/v1/completions", json=body).raise_for_status()
        wait_for(lambda: sum(each.report()["cache_used_bytes"] for each in entries) <= 2 * MIB, "caches to shrink")
        again = served.http.post("/v1/completions", json=body).json()
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 299
        assert [each.loads for each in entries] == [1, 1]


def test_settings_for_several_models_apply_as_far_as_they_suit_each(models, tmp_path):
    save_embedder(tmp_path, max_position_embeddings=64)
    with served_from(config_of(models, extra_model=(f"b={tmp_path}",), max_model_len=512, draft="ngram")) as served:
        served.http.post("/v1/embeddings", json={"model": "b", "input": "a"}).raise_for_status()
        assert [(card.id, card.max_model_len) for card in served.client.models.list()] == [("a", 512), ("b", 64)]


def test_caches_share_the_budget(models):
    pair = config_of(models).each_model()
    roomy = shares_of(pair, 1000 * MIB)
    assert 999 * MIB < sum(share.total for share in roomy) <= 1000 * MIB
    assert roomy[0].allowance.cache_bytes == roomy[1].allowance.cache_bytes

    tight = room_for_one(config_of(models)) - 3 * MIB
    for share in shares_of(pair, tight):
        assert (share.total, 256 <= share.context < 2048, share.allowance.cache_bytes < 2 * MIB) == (tight, True, True)
    fixed = shares_of(config_of(models, kv_cache_memory=MIB).each_model(), None)
    assert {share.allowance.cache_bytes for share in fixed} == {MIB}


def test_a_draft_model_counts_against_the_budget(models):
    draft = models["b"][0]
    without, drafting = (
        shares_of(config_of(models, kv_cache_memory=4 * MIB, draft=each).each_model(), None)
        for each in (None, str(draft))
    )
    assert drafting[0].total - without[0].total > (draft / "model.safetensors").stat().st_size
    assert drafting[1].total == without[1].total
    roomy = shares_of(config_of(models, draft=str(draft)).each_model(), 1000 * MIB)
    assert 990 * MIB < sum(share.total for share in roomy) <= 1000 * MIB


def test_models_from_a_file_and_settings_that_stay_with_the_first(tmp_path):
    odd, file = tmp_path / "lr=0.1", tmp_path / "stoker.toml"
    odd.mkdir()
    file.write_text(f'model = "x"\nrevision = "v1"\nquant = "q4_0"\nextra_model = ["b=y", {json.dumps(str(odd))}]')
    configs = resolve(ServerConfig, {}, file).each_model()
    assert [(each.name, each.model, each.revision, each.quant) for each in configs] == [
        ("x", "x", "v1", "q4_0"),
        ("b", "y", None, "q4_0"),
        (str(odd), str(odd), None, "q4_0"),
    ]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unloading_gives_the_memory_back(models, tmp_path):
    save_tiny(tmp_path, hidden_size=768, intermediate_size=4096, num_hidden_layers=3)
    weights = (tmp_path / "model.safetensors").stat().st_size
    with (
        process.serving(models["a"][0], f"big={tmp_path}") as (url, server),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
    ):
        before = process.memory(server, "VmRSS")
        for stream in (False, True, True):
            http.post("/v1/completions", json={"model": "big", "prompt": PROMPT, "stream": stream}).raise_for_status()
            assert http.post("/v1/completions", json={"model": "big", "prompt": []}).status_code == 400
            assert process.memory(server, "VmRSS") - before > 0.9 * weights
            assert http.post("/v1/models/unload", json={"model": "big"}).json()["state"] == "unloaded"
            kept = process.memory(server, "VmRSS") - before
            print(f"\n{kept / MIB:.1f} MiB kept of {weights / MIB:.0f} MiB of weights")
            assert kept < 0.15 * weights
