import random
from collections import Counter
from queue import SimpleQueue

import numpy as np
import pytest

import stoker
from stoker.config import Config
from stoker.engine.core import Core
from stoker.engine.request import Failed, Request, SamplingParams
from stoker.engine.stopping import StopStrings
from stoker.errors import EngineError, RequestError
from stoker.llm.loading import load_model
from tests.fleet.services import wait_for
from tests.tiny import VOCAB, oracle_logprobs, random_tokens, save_tiny

PROMPT, EOS = random_tokens(20), 257


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = save_tiny(folder)
    (folder / "generation_config.json").write_text('{"top_k": 3, "eos_token_id": 257}')
    return str(folder), model


@pytest.fixture(scope="module")
def tiny(saved):
    with stoker.LLM(saved[0], max_model_len=64, logprobs_mode="processed_logprobs", kv_cache_dtype="f32") as llm:
        yield llm


def test_defaults_come_from_the_model_and_a_request_overrides_them(tiny):
    assert len(tiny.generate(PROMPT, max_tokens=1, logprobs=40).choices[0].logprobs[0].top) == 3
    assert len(tiny.generate(PROMPT, max_tokens=1, logprobs=40, top_k=0).choices[0].logprobs[0].top) == 40


def test_presence_and_frequency_count_only_the_reply(tiny, saved):
    penalties = {"presence_penalty": 0.3, "frequency_penalty": -0.9}
    reply = tiny.generate(PROMPT, max_tokens=25, temperature=0, ignore_eos=True, **penalties).choices[0].token_ids
    assert max(Counter(reply).values()) > 2
    for step, logprobs in enumerate(oracle_logprobs(saved[1], PROMPT + reply)[len(PROMPT) - 1 : -1]):
        counts = np.bincount(np.array(reply[:step], int), minlength=VOCAB)
        assert reply[step] == (logprobs - 0.3 * (counts > 0) + 0.9 * counts).argmax()


def test_endings(tiny):
    def ending(**params):
        choice = tiny.generate(PROMPT, **params).choices[0]
        return len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert ending(logit_bias={EOS: 100}) == (1, "stop", None)
    assert ending(logit_bias={EOS: 100}, min_tokens=5) == (6, "stop", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=7) == (7, "length", None)
    assert ending(logit_bias={9: 100}, stop_token_ids=[9], ignore_eos=True) == (1, "stop", 9)
    assert ending(ignore_eos=True, max_tokens=10**9) == (44, "length", None)
    assert ending(max_tokens=0) == (0, "length", None)


def test_each_choice_has_its_own_seed(tiny):
    def replies(**params):
        return [
            tuple(choice.token_ids)
            for choice in tiny.generate(PROMPT, max_tokens=20, ignore_eos=True, **params).choices
        ]

    four = replies(n=4, seed=5)
    assert len(set(four)) == 4
    assert replies(n=2, seed=5) == four[:2]
    assert replies(seed=6)[0] not in four
    assert replies() != replies()


def test_a_request_that_rules_out_every_token_fails_alone(tiny):
    with pytest.raises(EngineError, match="no token could be chosen"):
        tiny.generate(PROMPT, min_tokens=1, stop_token_ids=list(range(VOCAB)))
    assert tiny.generate(PROMPT, max_tokens=2, ignore_eos=True).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, float("nan"), float("inf"), "1", True)),
        *(("logit_bias", value) for value in ({VOCAB: 1}, {-1: 1}, {1: 101}, [1])),
        *(("stop", value) for value in ("", [1], ["a"] * 65)),
        *(("n", value) for value in (0, 129, None, 1.5)),
        *{"top_p": 1.1, "top_k": -2, "min_p": 2, "repetition_penalty": 0, "presence_penalty": 3}.items(),
        *{"max_tokens": -1, "min_tokens": 45, "logprobs": 129, "stop_token_ids": [VOCAB], "seed": 2**64}.items(),
    ],
)
def test_a_bad_parameter_is_named(tiny, name, value):
    with pytest.raises(RequestError, match=name) as caught:
        tiny.generate(PROMPT, **{name: value})
    assert caught.value.param == name


def test_a_long_prompt_is_refused_with_both_counts(tiny):
    with pytest.raises(RequestError, match="65 tokens > 64"):
        tiny.generate([1] * 65, max_tokens=0)
    with pytest.raises(RequestError, match="64 tokens > 63"):
        tiny.generate([1] * 64)
    assert len(tiny.generate([1] * 63).choices[0].token_ids) == 1


def test_a_dead_engine_fails_what_it_holds_and_refuses_more(saved, monkeypatch):
    engine, events = load_model(Config(model=saved[0])).engine, SimpleQueue()
    monkeypatch.setattr(Core, "step", lambda self: 1 / 0)
    engine.submit(request := Request("a", PROMPT, SamplingParams()), events.put)
    assert isinstance(events.get(timeout=60), Failed)
    assert not engine.healthy
    with pytest.raises(EngineError, match="stopped"):
        engine.submit(request, events.put)


def test_stop_strings_lose_and_repeat_nothing():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        matcher, shown, fed, stop = StopStrings(stops), "", "", None
        while stop is None and len(fed) < 12:
            fed += (piece := "".join(rng.choices("abc", k=rng.randint(0, 3))))
            text, stop = matcher.push(piece)
            shown += text
            assert stop or any(each.startswith(fed[len(shown) :]) for each in stops)
        assert shown + matcher.flush() == fed[: min((fed.index(each) for each in stops if each in fed), default=None)]


def test_stats_count_what_ran_and_a_flush_forgets_it(saved):
    engine = load_model(Config(model=saved[0])).engine

    def run():
        events = SimpleQueue()
        engine.submit(Request("a", PROMPT, SamplingParams(max_tokens=3, ignore_eos=True)), events.put)
        return [events.get(timeout=60) for _ in range(4)]

    first, second = run(), run()
    assert first[0].queued_seconds > 0 and first[0].prefill_seconds > 0
    assert 0 == first[1].decode_seconds < first[2].decode_seconds < first[3].decode_seconds
    stats = engine.stats()
    assert (stats.running, stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (0, 40, 19, 6)
    assert 0 < stats.cache_idle_bytes == stats.cache_used_bytes < stats.cache_total_bytes
    engine.flush_cache()
    assert engine.stats().cache_used_bytes == 0
    assert (second[0].cached_tokens, run()[0].cached_tokens) == (19, 0)
    engine.close()
    assert engine.stats().generated_tokens == 9
    with pytest.raises(EngineError, match="closed"):
        engine.flush_cache()


def test_the_latest_conversation_is_kept_whole_while_there_is_room(saved):
    with stoker.LLM(saved[0], kv_cache_memory="2MiB") as llm:
        turn = random_tokens(llm.max_model_len - 40)
        llm.generate(turn, max_tokens=1)
        assert llm.generate([*turn, 1, 2, 3], max_tokens=1).cached_tokens == len(turn)


def test_idle_prefixes_give_way_when_the_machine_runs_short(saved, monkeypatch):
    monkeypatch.setattr("stoker.engine.engine._LOOK_SECONDS", 0.01)
    with stoker.LLM(saved[0]) as llm:
        llm.generate(PROMPT, max_tokens=1)
        assert llm.generate(PROMPT, max_tokens=1).cached_tokens
        monkeypatch.setattr("stoker.llm.assembly.available_memory", lambda: 0)
        wait_for(lambda: not llm._model.engine.stats().cache_used_bytes, "the cache to empty")
