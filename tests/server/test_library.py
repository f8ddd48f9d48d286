"""A server that was given no model, and the changes that any server's models may undergo."""

import asyncio
import shutil
import time
from dataclasses import replace

import httpx
import ollama
import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings

from stoker.checkpoint.library import list_library
from stoker.config import ServerConfig
from stoker.llm.bundle import open_bundle
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.sharing import budget_of, share_on_demand
from stoker.server.app import create_app
from stoker.server.pool import Pool
from tests.checkpoint.stores.builders import manifest_of, publish
from tests.fleet.services import wait_for
from tests.library import CHAT, EMBED, GGUF, RANK, pull, served_library
from tests.server.harness import HELLO, WatchedEngine, error_of
from tests.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("library_hub")
SHORT = {"num_predict": 4, "temperature": 0}


@pytest.fixture
def served(library_hub):
    with served_library() as running:
        yield running


@pytest.fixture
def client(served):
    with ollama.Client(served.url, trust_env=False) as client:
        yield client


def listed(client):
    return [each.model for each in client.list().models]


def refusal(action, *arguments, **options):
    with pytest.raises(ollama.ResponseError) as caught:
        action(*arguments, **options)
    return f"{caught.value.status_code} {caught.value.error}"


def test_ollamas_client_does_all_that_it_does_with_ollama(client, published):
    assert listed(client) == []
    first, *files, last = client.pull(f"hf.co/{CHAT}", stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    weights = [each for each in files if each.status == "pulling model.safetensors"]
    assert weights[-1].completed == weights[-1].total == (published / CHAT / "model.safetensors").stat().st_size
    assert [client.pull(each).status for each in (EMBED, GGUF)] == ["success"] * 2
    assert listed(client) == [CHAT, f"{GGUF}:Q8_0", EMBED]
    assert [client.show(each).capabilities[0] for each in (CHAT, GGUF, EMBED)] == ["completion"] * 2 + ["embedding"]
    assert client.ps().models == []

    system = [{"role": "system", "content": "Be brief."}]
    plain, brief = (client.chat(CHAT, each, options=SHORT) for each in (HELLO, system + HELLO))
    assert len(client.embed(EMBED, ["a", "b"]).embeddings) == 2
    assert client.copy(CHAT, "short").status == "success"
    assert client.chat("short:latest", HELLO, options=SHORT).message == plain.message
    assert client.create("brief", from_="short", system="Be brief.", parameters=SHORT).status == "success"
    assert client.delete("short").status == "success"
    made = client.chat("brief", HELLO)
    assert (made.message, made.prompt_eval_count, made.eval_count) == (brief.message, brief.prompt_eval_count, 4)
    assert {"num_predict 4", "temperature 0"} <= set(client.show("brief").parameters.splitlines())

    assert [
        each.status for each in client.create("brief", from_="brief", parameters={"num_predict": 2}, stream=True)
    ] == ["success"]
    again = client.chat("brief", HELLO)
    assert (again.prompt_eval_count, again.eval_count) == (brief.prompt_eval_count, 2)
    assert refusal(client.delete, CHAT).startswith("409 acme/chat has the weights of brief")
    for name in ("brief", CHAT, GGUF):
        client.delete(name)
    assert listed(client) == [each.model for each in client.ps().models] == [EMBED]
    assert refusal(client.chat, CHAT, HELLO).startswith("404")


def test_what_cannot_be_pulled_made_or_deleted_is_refused_with_the_cause(client, published, tmp_path):
    pull(CHAT, EMBED)
    publish(
        tmp_path / "ollama",
        "library/theirs/latest",
        manifest_of(tmp_path / "ollama", published / GGUF / "chat-Q8_0.gguf"),
    )
    for expected, action, arguments, options in [
        ("400 'llama3.2:3b' is not a Hugging Face model", client.pull, ["llama3.2:3b"], {}),
        ("404 acme/absent: is not a model on Hugging Face", client.pull, ["acme/absent"], {}),
        ("400", client.pull, [str(published / CHAT)], {}),
        ("404", client.create, ["a"], {"from_": str(published / CHAT)}),
        ("400 '../a' cannot be a model's name", client.copy, [CHAT, "../a"], {}),
        ("409 the name 'acme/embed' is taken", client.copy, [CHAT, EMBED], {}),
        ("400 template is not supported", client.create, ["a"], {"from_": CHAT, "template": "{{ .Prompt }}"}),
        ("400 parameters.top_p", client.create, ["a"], {"from_": CHAT, "parameters": {"top_p": 2}}),
        ("400 parameters.mirostat", client.create, ["a"], {"from_": CHAT, "parameters": {"mirostat": 2}}),
        ("403 theirs:latest is in Ollama's store", client.delete, ["theirs"], {}),
    ]:
        assert refusal(action, *arguments, **options).startswith(expected)
    assert "acme/absent: is not a model" in refusal(list, client.pull("acme/absent", stream=True))
    assert listed(client) == [CHAT, EMBED, "theirs:latest"]


def test_a_misspelt_name_gets_the_nearest_in_the_library(served, client):
    pull(CHAT)
    client.copy(CHAT, "me/mario")
    for typed, meant in (("acme/chatt", CHAT), ("me/marioo", "me/mario")):
        loading = error_of(served.http.post("/v1/models/load", json={"model": typed}), 404)["message"]
        refusals = [refusal(action, typed) for action in (client.generate, client.show, client.pull, client.delete)]
        assert [each for each in (loading, *refusals) if f"did you mean {meant!r}?" not in each] == []
        assert "offline" not in loading


def test_the_modelfile_has_the_settings_that_it_can_quote(client):
    pull(CHAT)
    client.create("a", from_=CHAT, system='Say "hi".\nBe brief.', parameters={"num_predict": 4, "stop": ["x\n"]})
    client.create("b", from_=CHAT, system='a"""\nPARAMETER seed 1', parameters={"stop": ["x", '"']})
    expected = 'FROM a\nPARAMETER num_predict 4\nPARAMETER stop """x\n"""\nSYSTEM """Say "hi".\nBe brief."""\n'
    assert [client.show(each).modelfile for each in "ab"] == [expected, "FROM b\n"]


def test_a_chat_starts_no_download_and_opens_no_path(served, library_hub, published, monkeypatch):
    monkeypatch.chdir(published)
    for name in (CHAT, str(published / CHAT), f"./{CHAT}", f"a={published / CHAT}"):
        reply = served.http.post("/v1/chat/completions", json={"model": name, "messages": HELLO})
        assert error_of(reply, 404)["code"] == "model_not_found"
    assert error_of(served.http.post("/v1/completions", json={"prompt": "a"}), 400)["param"] == "model"
    for headers in ({}, {"anthropic-version": "2023-06-01"}, {"x-typesafe-sdk": "1"}):
        assert served.http.get("/v1/models", headers=headers).is_success
    assert library_hub.requests == 0


def test_what_other_processes_do_to_the_library_is_seen(served, client, library_hub, tmp_path):
    pull(CHAT)
    assert client.chat(CHAT, HELLO, options=SHORT).done
    [old] = served.pool.entries
    save_tiny(tmp_path / "longer", max_position_embeddings=4096)
    library_hub.publish(CHAT, tmp_path / "longer")
    pull(CHAT)
    assert [card.max_model_len for card in served.client.models.list()] == [4096]
    wait_for(lambda: not old.model, "the old commit to be unloaded")
    shutil.rmtree(tmp_path / "cache")
    assert listed(client) == []


def test_a_model_that_is_answering_is_not_deleted(served, client):
    pull(CHAT)
    client.generate(CHAT)
    [entry] = served.pool.entries
    entry.model = replace(entry.model, engine=WatchedEngine(entry.model.engine, stalled=True))
    entry.model.engine.close = entry.model.engine._engine.close
    with served.http.stream("POST", "/v1/completions", json={"model": CHAT, "prompt": "a", "stream": True}):
        assert refusal(client.delete, CHAT).startswith("409 acme/chat is answering")
    wait_for(lambda: not entry.users, "the request to end")
    client.delete(CHAT)
    assert (entry.model, list_library()) == (None, [])


@pytest.mark.parametrize(
    ("key", "address", "headers", "allowed"),
    [
        (None, "127.0.0.1", {}, True),
        (None, "127.0.0.1", {"origin": "http://localhost"}, True),
        (None, "127.0.0.1", {"origin": "http://localhost:5173"}, False),
        (None, "127.0.0.1", {"origin": "app://obsidian.md"}, False),
        (None, "127.0.0.1", {"x-forwarded-for": "127.0.0.1"}, False),
        (None, "127.0.0.1", {"host": "proxy.example"}, False),
        (None, "192.0.2.1", {}, False),
        ("key", "127.0.0.1", {}, False),
        ("key", "192.0.2.1", {"x-api-key": "key"}, True),
        ("key", "192.0.2.1", {"x-api-key": "key", "origin": "https://site.example"}, False),
    ],
)
def test_who_may_change_the_library(key, address, headers, allowed):
    config = ServerConfig(api_key=key, cors=("*",))
    transport = httpx.ASGITransport(create_app(Pool.open(config), config, on_loopback=False), client=(address, 1))

    async def statuses():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as http:
            routes = (
                "POST /api/pull",
                "POST /api/create",
                "POST /api/copy",
                "DELETE /api/delete",
                "POST /v1/models/load",
            )
            return [(await http.request(*each.split(), json={"model": "/absent"})).status_code for each in routes]

    assert set(asyncio.run(statuses())) <= ({400, 404} if allowed else {401, 403})


def test_keep_alive(served, client):
    pull(CHAT)

    def seconds_left():
        return [round(each.expires_at.timestamp() - time.time(), -1) for each in client.ps().models]

    client.chat(CHAT, HELLO, options=SHORT)
    assert seconds_left() == [300]
    client.generate(CHAT, keep_alive="1h30m")
    client.chat(CHAT, HELLO, options=SHORT)
    assert seconds_left() == [5400]
    client.embed(CHAT, "a", keep_alive=-1)
    assert seconds_left()[0] > 1e9
    for keep_alive in (0, "10ms"):
        assert client.chat(CHAT, HELLO, options=SHORT, keep_alive=keep_alive).eval_count == 4
        wait_for(lambda: not seconds_left(), "the model to be unloaded")
    client.generate(CHAT)
    assert seconds_left() == [300]


def test_a_named_model_stays_unless_the_settings_say_otherwise(published):
    with served_library(model=published / CHAT) as served:
        assert served.http.get("/v1/stats").json()["models"][0]["expires"] is None
    with served_library(model=published / CHAT, keep_alive=-1) as served:
        served.http.post("/api/generate", json={"prompt": "a", "keep_alive": 60, "options": SHORT}).raise_for_status()
        assert served.http.get("/v1/stats").json()["models"][0]["expires"] is None
    with served_library(model=published / CHAT, keep_alive="10ms") as served:
        wait_for(lambda: served.pool.entries[0].state == "unloaded", "the model to be unloaded")


def test_a_model_is_added_to_a_server_that_has_only_what_it_was_given(library_hub, published):
    pull(EMBED, RANK)
    library_hub.requests = 0
    with served_library(model=published / CHAT, served_model_name="first") as served:

        def load(model):
            return served.http.post("/v1/models/load", json={"model": model})

        assert error_of(served.http.post("/v1/embeddings", json={"model": EMBED, "input": "a"}), 404)
        for model in (EMBED, *[f"second={published / CHAT}"] * 2):
            assert load(model).json()["state"] == "loaded"
        assert "is taken" in error_of(load(f"first={published / EMBED}"), 409)["message"]
        assert "stoker pull" in error_of(load(GGUF), 404)["message"]
        assert served.http.post("/v1/embeddings", json={"model": EMBED, "input": "a"}).is_success
        states = [
            (each["name"], each["loads"], each["loaded"]) for each in served.http.get("/v1/stats").json()["models"]
        ]
        assert (states, library_hub.requests) == ([("first", 1, True), (EMBED, 1, True), ("second", 1, True)], 0)


def test_each_model_has_the_settings_of_its_table(published, tmp_path, caplog):
    pull(CHAT)
    (file := tmp_path / "stoker.toml").write_text(f"""
        sampling = {{ max_tokens = 3 }}
        alias = ["gpt-*=own"]
        [models."ACME/chat"]
        max_model_len = 512
        quant = "q8_0"
        system_prompt = "Be brief."
        sampling.temperature = 0
        [models.own]
        model = "{published / CHAT}"
        [models.misspelt]
    """)
    with served_library(file) as served:
        assert "'misspelt' are unused" in caplog.text  # before any request
        ask = served.client.chat.completions.create
        assert [(each.id, each.max_model_len) for each in served.client.models.list()] == [("own", 2048), (CHAT, 512)]
        assert served.http.get("/api/tags").json()["models"][1]["details"]["quantization_level"] == "Q8_0"
        own, *brief = (ask(model=each, messages=HELLO) for each in ("gpt-5", CHAT, CHAT))
        assert (own.model, own.usage.completion_tokens, brief[0].usage.completion_tokens) == ("own", 3, 3)
        assert brief[0].usage.prompt_tokens - own.usage.prompt_tokens == len("system: Be brief.") + 2
        assert brief[0].choices == brief[1].choices
    assert caplog.text.count("the settings for 'misspelt' are unused") == 1


def test_a_model_that_does_not_fit_is_listed_and_one_that_cannot_run_says_why(published, tmp_path):
    pull(CHAT)
    publish(tmp_path / "ollama", "library/broken/latest", "{")
    with (
        served_library(memory_budget=100_000, alias=f"*={CHAT}") as served,
        ollama.Client(served.url, trust_env=False) as client,
    ):
        assert [(each["name"], each["fits"]) for each in served.http.get("/api/tags").json()["models"]] == [
            (CHAT, False)
        ]
        assert "acme/chat needs" in refusal(client.chat, CHAT, HELLO)
        assert refusal(client.chat, "broken", HELLO).startswith("404 broken:latest cannot be run")


def test_a_langchain_rag_chain_loads_each_model_once(served):
    pull(CHAT, EMBED, RANK)
    store = InMemoryVectorStore.from_texts(
        ["a b", "b c", "c d", "d e"], OllamaEmbeddings(model=EMBED, base_url=served.url)
    )

    def reranked(question):
        texts = [each.page_content for each in store.similarity_search(question, 3)]
        reply = served.http.post("/v1/rerank", json={"model": RANK, "query": question, "documents": texts})
        return texts[reply.raise_for_status().json()["results"][0]["index"]]

    prompt = ChatPromptTemplate.from_template("{context} {question}")
    model = ChatOllama(model=CHAT, base_url=served.url, num_predict=4)
    chain = {"context": reranked, "question": RunnablePassthrough()} | prompt | model
    assert all(chain.invoke(each).usage_metadata["output_tokens"] for each in ("a", "c", "e"))
    assert [(each.state, each.loads) for each in served.pool.entries] == [("loaded", 1)] * 3


def test_on_a_gpu_a_model_leaves_room_for_those_that_come_later(published):
    machine = Hardware(32 << 30, 32 << 30, 8, (Gpu("cuda:0", 24 << 30, 24 << 30),))
    outlines = (open_bundle(ServerConfig(model=str(published / each))).outline for each in (CHAT, EMBED, RANK))
    assert sum(share_on_demand(each, machine, None).total for each in outlines) <= budget_of(None, machine)


def test_memory_that_other_programs_have_taken_since_the_start_counts(served, client, monkeypatch):
    pull(CHAT, GGUF)
    client.generate(GGUF)
    chat, gguf = served.pool.entries
    monkeypatch.setattr("stoker.server.pool.available_memory", lambda: 0 if gguf.model else 1 << 30)
    client.generate(CHAT)
    assert (chat.state, gguf.state) == ("loaded", "unloaded")
    monkeypatch.setattr("stoker.server.pool.available_memory", lambda: 0)
    assert "more memory than is free now" in refusal(client.generate, GGUF)
