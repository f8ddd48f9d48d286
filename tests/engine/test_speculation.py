"""Speculation changes no event. Every comparison here is exact."""

import json
import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.cli import app
from stoker.config import Config
from stoker.engine.cache.blocks import Cache, CacheBudget
from stoker.engine.grammar.compiler import Grammars
from stoker.engine.request import Reasoning, Request, SamplingParams
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.engine.task import Task
from stoker.errors import ConfigError, ModelError
from stoker.llm.assembly import new_core
from stoker.llm.loading import load_model
from stoker.tools.bench.decoding import decode
from tests.engine.fake import Eager, add, finish, replies
from tests.models.families import SMALL
from tests.tiny import open_runner, oracle_logprobs, random_tokens, save_tiny

MODELS = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5_moe_text", SMALL["qwen3_5_moe_text"]),
    "windows": ("gpt_oss", SMALL["gpt_oss"] | {"sliding_window": 20}),
}
PROMPT = random_tokens(15) * 3
SCHEMA = {"type": "array", "items": {"enum": ["alpha", "beta"]}, "minItems": 4}
REQUESTS = [
    ({"temperature": 0, "logprobs": 3}, None),
    ({"top_k": 4, "n": 3, "logprobs": 0, "prompt_logprobs": 0}, None),
    ({"temperature": 0, "presence_penalty": 0.4, "frequency_penalty": -0.6, "repetition_penalty": 1.3}, None),
    ({"logit_bias": {64: 9, 65: 8, 257: 7, 289: 7}, "min_tokens": 9, "stop": "bbb", "n": 2}, None),
    ({"json_schema": SCHEMA, "n": 2}, None),
    ({"regex": "(ab|c){9}", "thinking_budget": 6, "n": 4}, Reasoning("<a>", "</a>")),
    ({"regex": "[ab]+", "thinking_budget": 9, "stop": "aaa", "ignore_eos": True}, Reasoning("<", "<s>.", True)),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in (*MODELS, "padded")}
    for name, (family, settings) in MODELS.items():
        save_tiny(folders[name], family, **settings)
    save_tiny(folders["padded"], vocab_size=352)
    return {name: str(folder) for name, folder in folders.items()}


def serve(path, drafters, **settings):
    _, runner, placement = open_runner(path, threads=1, **settings)
    core = new_core(runner, placement, Eager(drafters, 5, random.Random(0)) if drafters else None)
    tokenizer, results = open_checkpoint(path).load_tokenizer(), []
    grammars = Grammars(tokenizer, runner.vocab_size)
    for index, (params, reasoning) in enumerate(REQUESTS):
        request = Request(str(index), PROMPT, SamplingParams(seed=index, max_tokens=40, **params), reasoning=reasoning)
        results.append([])
        core.add(Task(request, results[-1].append, {}, tokenizer, 2048, grammars.compile(request)))
    finish(core)
    core.flush_cache()
    assert core.stats().cache_used_bytes == 0
    return [replies(events) for events in results], core.stats()


def draft_model(path):
    _, runner, placement = open_runner(path, threads=1)
    plan = placement.memory
    return DraftModel(runner, Cache(runner.layout, runner, CacheBudget(plan.cache_bytes, 2**20, 2**20)), 2048, 64)


@pytest.mark.parametrize("name", MODELS)
def test_events_are_those_of_plain_decoding(folders, name):
    path = folders[name]
    expected, _ = serve(path, [])

    events, stats = serve(path, [draft_model(path)])  # it draws as the model itself does, unless its cache is wrong
    assert events == expected
    assert stats.drafted_tokens > 150 and stats.drafted_tokens - stats.accepted_tokens < 10  # but for stop strings

    room = int(3.5 * open_runner(path)[1].layout.peak_bytes(32, 16))
    drafters = [Lookup(), draft_model(folders["padded" if name == "hybrid" else "hybrid"])]
    events, stats = serve(path, drafters, kv_cache_memory=room, max_model_len=96, max_num_batched_tokens=24)
    assert events == expected
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_a_draft_model_may_have_less_padding(folders):
    assert serve(folders["padded"], [draft_model(folders["dense"])])[0] == serve(folders["padded"], [])[0]


def test_sampled_replies_have_the_distribution_that_transformers_gives(folders, tmp_path):
    oracle, prompt, samples = save_tiny(tmp_path), PROMPT[:5], 1536
    bias = dict.fromkeys((64, 65), 100)  # two letters, so that the replies can be listed
    expected = {(): 1.0}
    for _ in range(4):
        shorter, expected = expected, {}
        for reply, chance in shorter.items():
            weights = np.exp(oracle_logprobs(oracle, [*prompt, *reply])[-1, list(bias)].astype(float) / 1.5)
            expected |= {
                (*reply, token): chance * each for token, each in zip(bias, weights / weights.sum(), strict=True)
            }

    _, runner, placement = open_runner(tmp_path, threads=1)
    core = new_core(runner, placement, Eager([draft_model(folders["hybrid"])], 2, random.Random(0)))
    sampling = {"n": 128, "temperature": 1.5, "logit_bias": bias}
    requests = [add(core, str(seed), prompt, seed=seed, **sampling) for seed in range(samples // 128)]
    finish(core)
    tokens = [step.token_id for events in requests for step in replies(events)[1]]
    seen, stats = Counter(map(tuple, np.reshape(tokens, (samples, 4)).tolist())), core.stats()
    assert min(stats.accepted_tokens, stats.drafted_tokens - stats.accepted_tokens) > 300
    chi_square = sum((seen[reply] - samples * chance) ** 2 / (samples * chance) for reply, chance in expected.items())
    assert torch.special.gammaincc(torch.tensor(15 / 2), torch.tensor(chi_square / 2)) > 0.01


def repetitive(model):
    """Three letters, so that lookup is sure to be tried."""
    params = SamplingParams(max_tokens=80, seed=0, logit_bias={64: 100, 65: 98, 66: 97})
    with closing(model.engine):
        tokens = decode(model, "a" * 30, params).tokens
    return tokens, model.engine.stats().drafted_tokens


@pytest.mark.parametrize(
    ("draft", "backend"),
    [
        (None, "native"),
        ("ngram", "native"),
        ("dense", "native"),
        pytest.param("hybrid", "torch", marks=pytest.mark.slow),
    ],
)
def test_the_setting(folders, draft, backend):
    settings = {"model": folders["hybrid"], "threads": 1, "backend": backend, "kv_cache_memory": 64 << 20}
    tokens, drafted = repetitive(load_model(Config(draft=folders.get(draft, draft), **settings)))
    assert drafted and (tokens, 0) == repetitive(load_model(Config(draft="none", **settings)))


def test_it_is_off_by_default_where_rounding_could_change_a_reply(folders):
    assert not repetitive(load_model(Config(model=folders["dense"], threads=1, backend="torch")))[1]


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 1}, {"max_num_seqs": 1, "prefix_cache": False}, {}])
def test_by_default_it_needs_no_room_of_its_own(folders, settings):
    room = open_runner(folders["hybrid"])[1].layout.peak_bytes(112, 512)
    settings = {"model": folders["hybrid"], "threads": 1, "kv_cache_memory": room, "max_model_len": 112} | settings
    assert len({tuple(repetitive(load_model(Config(draft=each, **settings)))[0]) for each in (None, "none")}) == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_a_child_process(folders, ranks, monkeypatch):
    settings = {"model": folders["hybrid"], "threads": 1, "kv_cache_memory": 64 << 20, "kv_cache_dtype": "f32"}
    config = Config(draft=folders["dense"], tensor_parallel_size=ranks, **settings)
    with monkeypatch.context() as patch:
        patch.setattr("stoker.llm.loading.runs_in_child", lambda _: True)
        model = load_model(config)
    assert model.engine.extras.plan.placement.ranks == ranks
    tokens, drafted = repetitive(model)
    assert drafted and tokens == repetitive(load_model(Config(draft="none", **settings)))[0]


def test_the_benchmarks(folders):
    def lines(command):
        result = CliRunner().invoke(
            app, ["bench", command, folders["dense"], "--tokens=24", "--rounds=2", "--threads=1"]
        )
        assert result.exit_code == 0, result.exception
        return result.stdout.splitlines()

    edit, prose = lines("draft")
    assert edit.startswith("copy and edit") and prose.startswith("free prose")
    assert edit.endswith("the same output") and prose.endswith("the same output")
    assert "tokens/s against" in lines("schema")[0]


def test_a_draft_that_is_no_model_is_refused(folders, tmp_path):
    with pytest.raises(ModelError, match="--draft takes `auto`, `ngram`, `none` or a model"):
        stoker.LLM(folders["dense"], draft=str(tmp_path))


def test_another_vocabulary_is_refused(folders, tmp_path):
    save_tiny(tmp_path)
    file = tmp_path / "tokenizer.json"
    stored = json.loads(file.read_text())
    stored["model"]["vocab"] |= {"a": 65, "b": 64}
    file.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match=r"another vocabulary .* its token 64 is 'b', not 'a'"):
        stoker.LLM(folders["dense"], draft=str(tmp_path))
