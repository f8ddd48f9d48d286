"""A Modelfile's settings reach the engine by every way in."""

import pytest

import stoker
from stoker.checkpoint.identity import find_identity
from stoker.config import Config
from tests.checkpoint.builders import refusal
from tests.checkpoint.stores.builders import CHATML, manifest_of, publish
from tests.models.gguf_files import save_gguf
from tests.server.harness import NAME, serving

PARAMS = {"stop": ["END", "<s>"], "temperature": 0.25, "presence_penalty": 1.5, "num_predict": 3, "repeat_last_n": 9}
EXAMPLE = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
HI = [{"role": "user", "content": "Hi"}]
TURNS = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in EXAMPLE + HI)


def prompt(system):
    return f"<|im_start|>system\n{system}<|im_end|>\n{TURNS}<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("weights"), "llama")[0]


@pytest.fixture
def tiny(store, weights):
    layers = {"system": "Be brief.", "template": CHATML, "params": PARAMS, "messages": EXAMPLE}
    publish(store, "library/tiny/1b", manifest_of(store, weights, **layers))
    with stoker.LLM("tiny:1b") as llm:
        yield llm


def test_every_protocol(tiny, monkeypatch):
    requests, submit = [], tiny._model.engine.submit
    monkeypatch.setattr(tiny._model.engine, "submit", lambda each, sink: (requests.append(each), submit(each, sink)))
    chats = {
        "/v1/chat/completions": {"messages": HI},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": HI, "max_tokens": 3},
        "/api/chat": {"messages": HI},
        "/api/generate": {"prompt": "Hi"},
    }
    with serving(tiny) as served:
        for route, body in (chats | {"/v1/completions": {"prompt": "Hi", "max_tokens": None}}).items():
            reply = served.http.post(route, json=body | {"model": NAME})
            assert reply.is_success, reply.text
        counted = served.http.post("/v1/messages/count_tokens", json={"model": NAME, "messages": HI}).json()[
            "input_tokens"
        ]
        own = {"stop": ["x"], "presence_penalty": 0, "temperature": 0, "max_tokens": 1}
        messages = [{"role": "system", "content": "Mine."}, *HI]
        served.http.post("/v1/chat/completions", json={"model": NAME, "messages": messages, **own}).raise_for_status()
    overridden = requests.pop()
    tiny.chat(HI)
    tiny.generate("Hi")

    chat, texts = prompt("Be brief."), [tiny._model.detokenize(each.prompt) for each in requests]
    assert texts == [*[chat] * len(chats), "Hi", chat, "Hi"]
    assert counted == len(requests[0].prompt)
    expected = {"stop": ("END",), "stop_token_ids": [256], "temperature": 0.25, "presence_penalty": 1.5}
    expected |= {"max_tokens": 3, "penalty_window": 9}
    for request in requests:
        assert {name: getattr(request.params, name) for name in expected} == expected
    assert tiny._model.detokenize(overridden.prompt) == prompt("Mine.")
    assert {name: getattr(overridden.params, name) for name in own} == own
    assert tiny._model.identity.digest == find_identity(Config(model="tiny:1b"))


def test_a_parameter_out_of_range_is_refused_at_load(store, weights):
    publish(store, "library/tiny/1b", manifest_of(store, weights, params={"presence_penalty": 9}))
    assert "presence_penalty" in refusal(stoker.LLM, "tiny:1b")
