import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import SimpleQueue

import anthropic
import httpx
import ollama
import openai
import pytest

from stoker.config import ServerConfig
from stoker.engine.request import Delta, Prefilled
from stoker.fleet.chat_form import Formatter
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.routes import with_defaults
from stoker.fleet.submission import GenerationParams
from stoker.server.http.listener import Listener
from tests.fleet.front import HELLO, deployment, front, ok
from tests.fleet.rig import ADMIN, add_deployed, bare_fleet
from tests.server.harness import LEGACY_ROUTE, PATIENCE, error_of, pool_of, serving_pool
from tests.support import SMOL

MESSAGES = [{"role": "user", "content": "Hello"}]
PARAMS = {"temperature": 0.7, "top_p": 0.95, "min_p": 0.05, "top_k": 60, "presence_penalty": 0.1}


def through_openai(url, model, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        got = client.chat.completions.create(model=model, messages=MESSAGES, stream=stream)
        return (
            "".join(each.choices[0].delta.content or "" for each in got) if stream else got.choices[0].message.content
        )


def through_completions(url, model, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        got = client.completions.create(model=model, prompt="Hello", stream=stream)
        return "".join(each.choices[0].text for each in (got if stream else [got]))


def through_responses(url, model, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        got = client.responses.create(model=model, input="Hello", stream=stream)
        return "".join(e.delta for e in got if e.type == "response.output_text.delta") if stream else got.output_text


def through_anthropic(url, model, stream):
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        got = client.messages.create(model=model, messages=MESSAGES, max_tokens=96, stream=stream)
        return "".join(e.delta.text for e in got if e.type == "content_block_delta") if stream else got.content[0].text


def through_ollama_chat(url, model, stream):
    got = ollama.Client(url).chat(model, MESSAGES, stream=stream)
    return "".join(each.message.content for each in (got if stream else [got]))


def through_ollama_generate(url, model, stream):
    got = ollama.Client(url).generate(f"{model}:latest", "Hello", stream=stream)
    return "".join(each.response for each in (got if stream else [got]))


@pytest.fixture(scope="module")
def http(tmp_path_factory, bots):
    with (
        bare_fleet(tmp_path_factory.mktemp("fleet")) as fleet,
        deployment("cat_v1", " Meow.\nYou: no", template=Formatter().chat_template(), key="its-own") as cat,
        closing(Listener("127.0.0.1", 0)) as silent,
    ):
        add_deployed(fleet, "ann", bots.ann.url, generation_params=PARAMS | {"best_of": 3, "max_output_tokens": 96})
        add_deployed(fleet, "bob", bots.bob.url, generation_params={"best_of": 1, "max_input_tokens": 300})
        add_deployed(fleet, "cat", formatter={}, generation_params={"best_of": 1, "max_input_tokens": 60})
        add_deployed(fleet, "dead", silent.url)
        fleet.deactivate(add_deployed(fleet, "old"))
        fleet.deployer["cat_v1"] = Address(cat.url, "its-own")
        fleet.promote("ann_v1", "production")
        with front(fleet) as client:
            client.cat = cat
            yield client


@LEGACY_ROUTE
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [each for name, each in dict(globals()).items() if name.startswith("through_")])
def test_every_protocol_gets_the_submissions_parameters(http, bots, ask, stream):
    assert ask(http.url, "production", stream) == "Ahoy there."
    params = bots.ann.requests[-1].params
    assert {name: getattr(params, name) for name in PARAMS} == PARAMS
    assert (params.max_tokens, params.best_of or params.n) == (96, 3)


def test_what_a_request_sets_wins(http, bots):
    body = {"model": "ann_v1", "messages": MESSAGES, "stop": [], "temperature": 0, "max_completion_tokens": 15, "n": 2}
    answer = ok(http.post("/v1/chat/completions", json=body))
    assert [each["message"]["content"] for each in answer["choices"]] == ["Ahoy there.\nMor"] * 2
    assert (answer["model"], bots.ann.requests[-1].params.temperature) == ("ann_v1", 0)


def test_models_are_listed_in_each_protocols_form(http):
    names = ["production", "ann_v1", "bob_v1", "cat_v1", "dead_v1"]
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="none") as client:
        assert [each.id for each in client.models.list()] == names
        assert client.models.retrieve("production").root == "ann_v1"
    with anthropic.Anthropic(base_url=http.url, api_key="none") as client:
        assert [each.display_name for each in client.models.list()] == names


def test_refusals_have_each_protocols_shape(http):
    def post(path, model, **more):
        return http.post(path, json={"model": model, "messages": MESSAGES, "max_tokens": 5} | more)

    assert error_of(post("/v1/chat/completions", "nobody"), 404)["code"] == "model_not_found"
    assert error_of(post("/v1/chat/completions", "old_v1"), 409)["message"] == "old_v1 is inactive, not deployed"
    assert error_of(post("/v1/chat/completions", "dead_v1"), 503)["code"] == "model_not_ready"
    assert error_of(post("/v1/chat/completions", "bob_v1", top_p=7), 400)["param"] == "top_p"
    assert error_of(post("/v1/completions", None), 400)["param"] == "model"
    assert error_of(http.post("/v1/completions", content=b"{"), 400)["code"] == "invalid_json"
    assert post("/v1/messages", "nobody").json()["error"]["type"] == "not_found_error"
    assert "nobody" in post("/api/chat", "nobody").json()["error"]
    assert post("/api/chat", "bob_v1", options=3).status_code == 400


def test_a_deployments_controls_are_out_of_reach(http):
    assert http.post("/api/generate", json={"model": "bob_v1", "keep_alive": 0}).status_code == 403
    for path in ("/v1/models/unload", "/v1/cache/flush"):
        assert http.post(path, json={"model": "bob_v1"}, headers=ADMIN).status_code in (404, 405)


def test_chaiverses_chat_uses_the_formatter_within_the_window(http):
    form = {
        "memory": "A cat, and a proud one",
        "bot_name": "Tom",
        "chat_history": [{"sender": "Tom", "message": "Purr"}],
    }
    form["chat_history"] += [{"sender": "You", "message": "Say something"}]
    reply = ok(http.post("/models/cat_v1/chat", json=form))
    assert reply == {
        "model_input": "Tom's Persona: A cat, an\n####\nTom: r\nYou: Say something\nTom:",
        "model_output": "Meow.",
    }
    assert http.cat.prompts[-1] == reply["model_input"] and len(http.cat.requests[-1].prompt) == 60


def test_the_protocols_use_the_formatter_too(http):
    assert through_anthropic(http.url, "cat_v1", False) == " Meow."
    assert http.cat.prompts[-1] == "You: Hello\nBot:"


def test_chaiverses_chat_uses_the_chat_template_without_a_formatter(http, bots):
    history = [{"sender": "You" if n % 2 else "Bot", "message": f"Line {n}"} for n in range(100)]
    reply = ok(http.post("/models/bob_v1/chat", json={"memory": "Be brief.", "chat_history": history}))
    assert reply == {"model_input": bots.bob.prompts[-1], "model_output": "Hi."}
    assert reply["model_input"].startswith("<|im_start|>system\nBe brief.<|im_end|>\n")
    assert reply["model_input"].endswith("Line 99<|im_end|>\n<|im_start|>assistant\n")
    assert 280 < len(bots.bob.requests[-1].prompt) <= 300


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "at least one"),
        ({"history": []}, "history"),
        (HELLO | {"bot_name": "You"}, "differ"),
        ({"memory": 1}, "str"),
    ],
)
def test_a_bad_chat_is_refused(http, body, cause):
    assert cause in error_of(http.post("/models/bob_v1/chat", json=body), 400)["message"]


@contextmanager
def stalled(bot):
    engine = bot.model.engine
    engine.stalled, engine.submitted, engine.aborted = True, SimpleQueue(), SimpleQueue()
    try:
        yield engine
    finally:
        engine.stalled = False


def test_a_stream_outlives_its_alias_and_holds_up_the_drain(start, bots):
    fleet, http = start()
    fleet.promote("ann_v1", "production")
    body = {"model": "production", "prompt": "Hello", "stream": True}
    with stalled(bots.ann) as engine, http.stream("POST", "/v1/completions", json=body) as stream:
        _, sink = engine.submitted.get(timeout=PATIENCE)
        lines = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: "))
        sink(Prefilled(0))
        sink(Delta(0, 1, "Still "))
        assert json.loads(next(lines))["choices"][0]["text"] == "Still "

        ok(http.post("/models/bob_v1/promote", headers=ADMIN))
        fleet.deactivate("ann_v1")
        assert ok(http.post("/models/production/chat", json=HELLO))["model_output"] == "Hi."
        assert not fleet.drain("ann_v1", 0)

        sink(Delta(0, 1, "here", finish_reason="stop"))
        assert json.loads(next(lines))["choices"][0]["text"] == "here"
        assert list(lines) == ["[DONE]"]
    assert fleet.drain("ann_v1", PATIENCE)


def test_no_request_is_dropped_while_an_alias_moves_and_its_holders_stop(start):
    fleet, http = start()
    fleet.promote("ann_v1", "production")
    done, answered = threading.Event(), SimpleQueue()

    def keep_asking(stream):
        while not done.is_set():
            answer = http.post("/v1/completions", json={"model": "production", "prompt": "Hi", "stream": stream})
            answered.put(answer)
            assert answer.status_code == 200 and (not stream or answer.text.endswith("data: [DONE]\n\n"))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, stream) for stream in (False, True, False, True)]
        try:
            for old, new in [("ann_v1", "bob_v1"), ("bob_v1", "ann_v1")] * 4:
                fleet.promote(new, "production")
                fleet.deactivate(old)
                assert fleet.drain(old, PATIENCE)
                address = fleet.deployer.pop(old)
                while new not in answered.get(timeout=PATIENCE).text:
                    pass
                fleet.deployer[old] = address
                fleet.store.update(old, status="deployed", task=None)
        finally:
            done.set()
    assert [each.exception() for each in clients] == [None] * 4


def test_a_client_that_leaves_is_aborted_at_the_deployment(start, bots):
    fleet, http = start()
    with stalled(bots.ann) as engine:
        with http.stream("POST", "/v1/completions", json={"model": "ann_v1", "prompt": "Hi", "stream": True}):
            request, _ = engine.submitted.get(timeout=PATIENCE)
        assert engine.aborted.get(timeout=PATIENCE) == request.id
    assert fleet.drain("ann_v1", PATIENCE)


def test_an_answer_that_breaks_off_is_not_taken_for_a_whole_one(start):
    fleet, http = start()
    with closing(Listener("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.listen()
        fleet.deployer["ann_v1"] = Address(listener.url)
        asked = pool.submit(http.post, "/v1/completions", json={"model": "ann_v1", "prompt": "Hi", "stream": True})
        with listener.socket.accept()[0] as connection:
            received = b""
            while not received.endswith(b"}"):
                received += connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\ndata\r\n")
        assert isinstance(asked.exception(PATIENCE), httpx.RemoteProtocolError)
    assert fleet.drain("ann_v1", PATIENCE)


def test_a_stored_response_is_found_after_its_alias_has_moved(start):
    fleet, http = start()
    fleet.promote("bob_v1", "production")
    first = ok(http.post("/v1/responses", json={"model": "production", "input": "Hello"}))
    fleet.promote("ann_v1", "production")
    following = {"model": "production", "input": "And?", "previous_response_id": first["id"]}
    assert ok(http.post("/v1/responses", json=following))["model"] == "bob_v1"
    assert ok(http.get(f"/v1/responses/{first['id']}")) == first
    assert ok(http.delete(f"/v1/responses/{first['id']}"))["deleted"]
    assert http.get(f"/v1/responses/{first['id']}").status_code == 404


def test_other_origins_and_rebound_names_are_refused(start):
    _, http = start(cors=("https://app.example",), allowed_host=("fleet.example",))
    for method, path in [
        ("GET", "/leaderboard"),
        ("POST", "/arena/battles"),
        ("POST", "/v1/completions"),
        ("GET", "/"),
    ]:
        refused = http.request(method, path, headers={"origin": "https://other.example"})
        assert error_of(refused, 403)["code"] == "origin_not_allowed"
        assert (
            error_of(http.request(method, path, headers={"host": "other.example"}), 403)["code"] == "host_not_allowed"
        )
    ok(http.get("/leaderboard", headers={"host": "fleet.example"}))
    allowed = {"origin": "https://app.example"}
    assert http.get("/v1/models", headers=allowed).headers["access-control-allow-origin"] == "https://app.example"
    assert http.post("/models/bob_v1/promote", headers=allowed | ADMIN).status_code == 403


def test_each_key_opens_its_own_routes(start):
    _, http = start(api_key="reader")
    reader = {"x-api-key": "reader"}

    def statuses(method, path):
        return [http.request(method, path, headers=each).status_code for each in ({}, reader, ADMIN)]

    assert statuses("GET", "/health") == statuses("GET", "/assets/base.css") == [200, 200, 200]
    assert statuses("GET", "/leaderboard") == statuses("GET", "/v1/models") == [401, 200, 200]
    assert statuses("POST", "/models/bob_v1/promote") == statuses("GET", "/arena/battles") == [401, 401, 200]
    assert statuses("POST", "/arena/battles/own") == statuses("POST", "/arena/battles/judged") == [401, 401, 400]


@pytest.mark.slow
def test_a_real_model_decides_chats_and_is_listed_under_its_alias(llm, tmp_path):
    from typesafe_sdk import TypeSafeClient

    config = ServerConfig(model=SMOL, served_model_name="smol_v1", alias=("*_v1",))
    with (
        serving_pool(pool_of(llm._model, config), config) as served,
        bare_fleet(tmp_path) as fleet,
        front(fleet) as http,
    ):
        params = {"best_of": 2, "max_output_tokens": 12, "max_input_tokens": 64}
        fleet.promote(add_deployed(fleet, "smol", served.url, generation_params=params, formatter={}), "kev-latest")
        asked = {"state": "I was charged twice.", "questions": {"q": {"type": "noul", "instructions": "Is it money?"}}}
        direct = ok(served.http.post("/v1/systemone", json=asked))["answers"]
        assert ok(http.post("/v1/systemone", json=asked | {"model": "kev-latest"}))["answers"] == direct
        choice = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "legal": None}}
        wrapped = {"request": asked | {"model": "smol_v1", "questions": {"q": choice}}, "question": "q"}
        direct = ok(served.http.post("/v1/systemone/permute", json=wrapped))
        wrapped["request"]["model"] = "kev-latest"
        assert ok(http.post("/v1/systemone/permute", json=wrapped)).keys() == direct.keys()
        with TypeSafeClient(base_url=http.url, api_key="none") as client:
            assert [each.name for each in client.models.list().models] == ["kev-latest", "smol_v1"]
        assert [each.model for each in ollama.Client(http.url).list().models] == ["kev-latest", "smol_v1"]
        assert ollama.Client(http.url).show("kev-latest").details.family
        fleet.promote("smol_v1", "production")
        assert ok(http.post("/v1/systemone", json=asked | {"model": "jev-latest"}))["model"] == "smol_v1"
        identity = ok(http.get("/v1/systemone/identity?model=jev-latest"))
        untuned = {"questions": {}, "target_accuracy": None}
        assert identity == {"model": "smol_v1", "identity": llm._model.identity.digest} | untuned

        history = [{"sender": "You", "message": "Ships, seas and 海 " * 50 + "What is the capital of France?"}]
        reply = ok(http.post("/models/kev-latest/chat", json={"memory": "A guide. " * 50, "chat_history": history}))
        assert 62 <= len(llm._model.tokenize(reply["model_input"])) <= 64
        assert reply["model_input"].endswith("capital of France?\nBot:") and "\n" not in reply["model_output"]

        for name in ("reference", "judge"):
            add_deployed(fleet, name, served.url, generation_params=params)
        judged = {"judge": "judge_v1", "conversation": HELLO}
        assert ok(http.post("/arena/battles/judged", json=judged, headers=ADMIN))["winner"] in ("a", "b", "tie")


def test_a_request_with_an_image_gets_no_default_best_of():
    def best_of(path, **body):
        filled = with_defaults(path, body, GenerationParams())
        return filled.get("options", filled).get("best_of")

    assert best_of("/v1/chat/completions", messages=[{"content": [{"type": "text"}]}]) == 8
    assert best_of("/v1/chat/completions", messages=[{"content": [{"type": "image_url"}]}]) is None
    assert best_of("/v1/responses", input=[{"content": [{"type": "input_image"}]}], n=2) is None
    assert best_of("/api/chat", messages=[{"images": ["AAAA"]}]) is None


@pytest.mark.parametrize(
    ("path", "fields", "stops"),
    [
        ("/v1/chat/completions", {"tools": [{"type": "function"}]}, False),
        ("/v1/chat/completions", {"response_format": {"type": "json_object"}}, False),
        ("/v1/chat/completions", {"response_format": {"type": "text"}, "tools": []}, True),
        ("/v1/completions", {"regex": "a\nb"}, False),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}}, False),
        ("/v1/responses", {"text": {"verbosity": "low"}}, True),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema"}}}, False),
        ("/api/chat", {"format": "json"}, False),
    ],
)
def test_the_stopping_words_do_not_cut_a_call_or_a_constrained_answer(path, fields, stops):
    sent = with_defaults(path, fields, GenerationParams())
    assert (["\n"] in sent.get("options", sent).values()) is stops
    assert with_defaults("/v1/completions", fields | {"stop": ["x"]}, GenerationParams())["stop"] == ["x"]
