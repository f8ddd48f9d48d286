"""Speculation changes no event. Every comparison here is exact."""

import json
import random

import pytest

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.engine.cache import Cache, CacheBudget
from stoker.engine.grammar import Grammars
from stoker.engine.request import Reasoning, Request, SamplingParams
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.loader import new_core
from tests.engine.fake import Eager, finish, replies
from tests.models.families import SMALL
from tests.tiny import open_runner, random_tokens, save_tiny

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
    ({"logit_bias": {64: 9, 65: 8, 257: 7, 299: 7}, "min_tokens": 9, "stop": "bbb", "n": 2}, None),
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
    config, runner, plan = open_runner(path, threads=1, **settings)
    core = new_core(config, runner, plan, Eager(drafters, 5, random.Random(0)) if drafters else None)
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
    _, runner, plan = open_runner(path, threads=1)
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


@pytest.mark.parametrize("draft", ["ngram", "padded"])
def test_the_setting(folders, draft):
    def reply(**settings):
        with stoker.LLM(folders["dense"], threads=1, **settings) as llm:
            return llm.generate(PROMPT, max_tokens=60, seed=0, top_k=2, ignore_eos=True).choices

    assert reply(draft=folders.get(draft, draft)) == reply()


def test_another_vocabulary_is_refused(folders, tmp_path):
    save_tiny(tmp_path)
    file = tmp_path / "tokenizer.json"
    stored = json.loads(file.read_text())
    stored["model"]["vocab"] |= {"a": 65, "b": 64}
    file.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match=r"another vocabulary .* its token 64 is 'b', not 'a'"):
        stoker.LLM(folders["dense"], draft=str(tmp_path))
