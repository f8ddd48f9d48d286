"""The routes that embed and score, through the official SDKs, on a server with four kinds of model."""

import json
import logging
from contextlib import closing

import numpy as np
import ollama
import openai
import pytest
import tiktoken
from langchain_ollama import OllamaEmbeddings
from langchain_openai import OpenAIEmbeddings
from typer.testing import CliRunner

from stoker.cli import app
from stoker.config import ServerConfig
from stoker.errors import RequestError, StokerError
from stoker.server.pool import Pool
from stoker.server.protocols.openai import embeddings, token_ids
from tests.encoders import CONTEXT, TEXTS, declare, save_classifier, save_embedder
from tests.server.harness import HELLO, PATIENCE, error_of, serving_pool
from tests.tiny import save_tiny

LONG = "cat " * 200


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    oracles = {"embedder": save_embedder(root / "embedder"), "scorer": save_classifier(root / "scorer")}
    declare(root / "embedder", {"pooling_mode_mean_tokens": True})
    save_tiny(root / "chat")
    others = tuple(f"{name}={root / name}" for name in ("scorer", "chat"))
    config = ServerConfig(model=str(root / "embedder"), served_model_name="embedder", extra_model=others, threads=2)
    with (
        closing(Pool.open(config)) as pool,
        serving_pool(pool, config) as running,
        ollama.Client(running.url, timeout=PATIENCE, trust_env=False) as running.ollama,
    ):
        running.oracles, running.root = oracles, root
        running.means = np.array([oracles["embedder"].states(text).mean(0) for text in TEXTS])
        yield running


@pytest.fixture(autouse=True)
def foreign_vocabulary(monkeypatch):
    """tiktoken would download its own. These ids are as foreign, and all lie within the models' range."""
    ranks = {bytes([each]): each for each in range(256)}
    foreign = tiktoken.Encoding("bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": foreign}.__getitem__)
    token_ids._load_encoding.cache_clear()
    yield
    token_ids._load_encoding.cache_clear()


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_lists_say_what_each_model_is_for_before_it_is_loaded(served):
    stats = served.http.get("/v1/stats").json()["models"]
    assert {each["name"]: each["generates"] for each in stats} == {"embedder": False, "scorer": False, "chat": True}
    assert served.client.models.retrieve("scorer").max_model_len == CONTEXT
    assert [each.model for each in served.ollama.list().models] == ["embedder", "scorer", "chat"]
    shown = [served.ollama.show(name).capabilities for name in ("embedder", "scorer", "chat")]
    assert shown == [["embedding"], [], ["completion", "tools"]]


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openai_embeddings(served, form):
    ids = served.oracles["embedder"].tokenizer(TEXTS).input_ids
    for given in (TEXTS, ids):
        answer = served.client.embeddings.create(model="embedder", input=given, **form)
        close([each.embedding for each in answer.data], served.means)
        assert [each.index for each in answer.data] == [0, 1, 2, 3]
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    for given in (TEXTS[0], ids[0]):
        (only,) = served.client.embeddings.create(model="embedder", input=given, dimensions=8, **form).data
        close(only.embedding, served.means[0, :8])
    assert len(served.client.embeddings.create(model="chat", input="a", **form).data[0].embedding) == 96


def test_ollama_embeddings(served):
    answer = served.ollama.embed("embedder", TEXTS, dimensions=32)
    close(answer.embeddings, served.means[:, :32] / np.linalg.norm(served.means[:, :32], axis=1, keepdims=True))
    assert answer.prompt_eval_count > 0 < answer.total_duration
    assert served.ollama.embed("embedder").embeddings == []
    close(served.ollama.embeddings("embedder", TEXTS[0]).embedding, served.means[0])


def test_a_long_text_is_cut_only_on_request_and_the_answer_says_so(served):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is too long: 202 tokens > 96") as refusal:
        served.client.embeddings.create(model="embedder", input=["a", LONG])
    assert refusal.value.code == "context_length_exceeded"
    answer = served.client.embeddings.create(model="embedder", input=["a", LONG], extra_body={"truncate": True})
    assert ([each.truncated for each in answer.data], answer.usage.prompt_tokens) == ([False, True], 3 + CONTEXT)
    with pytest.raises(ollama.ResponseError, match="too long"):
        served.ollama.embed("embedder", LONG, truncate=False)


def test_ollamas_routes_cut_a_long_text_and_the_log_says_so(served, caplog):
    cut = served.client.embeddings.create(model="embedder", input=LONG, extra_body={"truncate": True}).data[0].embedding
    expected = np.array([served.means[0], cut])
    with caplog.at_level(logging.WARNING, "stoker"):
        found = OllamaEmbeddings(model="embedder", base_url=served.url).embed_documents([TEXTS[0], LONG])
    close(found, expected / np.linalg.norm(expected, axis=1, keepdims=True))
    assert f"truncated 1 of 2 inputs to the {CONTEXT} tokens" in caplog.text
    close(served.ollama.embeddings("embedder", LONG).embedding, cut)


def langchain(served, name="embedder", **settings):
    return OpenAIEmbeddings(model=name, base_url=f"{served.url}/v1", api_key="none", **settings)


def test_langchains_token_ids_give_the_vectors_of_their_texts(served):
    close(langchain(served).embed_documents(TEXTS), served.means)
    close(langchain(served).embed_query(TEXTS[0]), served.means[0])


@pytest.mark.parametrize("offline", [False, True])
def test_without_tiktokens_vocabulary_the_error_names_the_cure(served, monkeypatch, offline):
    def unreachable(name):
        assert not offline
        raise ConnectionError(name)

    ids = tiktoken.get_encoding("cl100k_base").encode(TEXTS[0])
    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
        embeddings.prepare(served.pool.entries[0].model, {"input": ids}, offline)
    close(langchain(served, check_embedding_ctx_length=False).embed_documents(TEXTS), served.means)


def test_ids_are_the_models_own_if_they_cannot_be_tiktokens_or_on_request(served):
    def vector(given, **fields):
        return served.client.embeddings.create(model="chat", input=given, extra_body=fields).data[0].embedding

    def ids(text):
        return served.http.post("/tokenize", json={"model": "chat", "prompt": text}).json()["tokens"]

    close(vector(ids("a cat")), vector("a cat"))
    with pytest.raises(openai.BadRequestError, match="own_token_ids"):
        vector(ids("a"))
    close(vector(ids("a"), own_token_ids=True), vector("a"))


def test_ids_without_the_models_special_tokens_are_not_taken_for_tiktokens(served):
    ids = served.oracles["embedder"].tokenizer("a", add_special_tokens=False).input_ids
    assert token_ids._text(token_ids._load_encoding(), ids)
    with pytest.raises(openai.BadRequestError, match="own_token_ids"):
        served.client.embeddings.create(model="embedder", input=ids)


def test_rerank(served):
    body = {"model": "scorer", "query": "cat", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 2}
    results = served.http.post("/v1/rerank", json=body).json()["results"]
    odds = np.diff([served.oracles["scorer"].logits("cat", text) for text in TEXTS[:3]])[:, 0]
    order = np.argsort(-odds)[:2]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(i, TEXTS[i]) for i in order]
    close([each["relevance_score"] for each in results], 1 / (1 + np.exp(-odds[order])))
    assert "document" not in served.http.post("/v1/rerank", json=body | {"return_documents": False}).text


def test_rerank_under_the_paths_of_cohere_jina_and_llama_server(served):
    def results(path, **fields):
        body = {"model": "scorer", "query": "cat", "documents": TEXTS[:2]} | fields
        return served.http.post(path, json=body).json()["results"]

    assert results("/rerank") == results("/v1/reranking") == results("/v1/rerank")
    assert results("/v2/rerank") == results("/v1/rerank", return_documents=False)
    assert results("/v2/rerank", documents=[LONG])[0]["truncated"]  # as Cohere does by default
    (cut,), (short,) = (
        results("/v2/rerank", documents=[LONG], max_tokens_per_doc=3),
        results("/rerank", documents=[_start(served, 3)]),
    )
    assert (cut["truncated"], cut["logit"]) == (True, short["logit"])


def _start(served, count):
    tokenizer = served.pool.entries[0].model.tokenizer
    return tokenizer.decode(tokenizer.encode(LONG, add_special_tokens=False)[:count])


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")])
def test_score(served, names):
    def scores(model, *sides, **fields):
        answer = served.http.post("/v1/score", json={"model": model, **dict(zip(names, sides, strict=True)), **fields})
        return [each["score"] for each in answer.json()["data"]]

    odds = np.diff([served.oracles["scorer"].logits("cat", text) for text in TEXTS[:2]])[:, 0]
    close(scores("scorer", "cat", TEXTS[:2]), 1 / (1 + np.exp(-odds)))
    close(scores("scorer", ["cat", "cat"], TEXTS[:2], use_activation=False), odds)
    units = served.means / np.linalg.norm(served.means, axis=1, keepdims=True)
    close(scores("embedder", TEXTS[0], TEXTS[:3]), units[:3] @ units[0])


def test_classify(served):
    oracle = served.oracles["scorer"]
    answer = served.http.post("/v1/classify", json={"model": "scorer", "input": ["cat", ["a", "b"]]}).json()
    assert answer["labels"] == ["no", "yes"]
    for each, logits in zip(answer["data"], (oracle.logits("cat"), oracle.logits("a", "b")), strict=True):
        close(each["logits"], logits)
        close(each["probs"], np.exp(logits) / np.exp(logits).sum())
        assert each["label"] == answer["labels"][logits.argmax()]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, "only embeds or scores text"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}, "only embeds or scores text"),
        ("/v1/responses", {"input": "Hi"}, "only embeds or scores text"),
        ("/api/chat", {"messages": HELLO}, "only embeds or scores text"),
        ("/api/generate", {"prompt": "Hi"}, "embeds or scores text"),
        ("/v1/completions", {"prompt": "Hi"}, "embeds or scores text"),
        ("/v1/embeddings", {}, "input is required"),
        ("/v1/embeddings", {"input": []}, "from 1 to 4096 items"),
        ("/v1/embeddings", {"input": [[]]}, "input[0] is empty"),
        ("/v1/embeddings", {"input": [1.5]}, "input must be"),
        ("/v1/embeddings", {"input": [["a", "b"]]}, "input must be"),
        ("/v1/embeddings", {"input": [[1, 300]], "own_token_ids": True}, "input has the token id 300"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "use truncate"),
        ("/v1/embeddings", {"model": "scorer", "input": "a"}, "it is a classifier"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "no sequence-classification head"),
        ("/v1/rerank", {"model": "scorer", "query": "a", "documents": [1]}, "documents[0]"),
        ("/v1/rerank", {"model": "scorer", "query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "one text, or as many"),
        ("/v1/classify", {"model": "chat", "input": "a"}, "no sequence-classification head"),
        ("/v1/classify", {"model": "scorer"}, "either input or messages"),
        ("/v1/classify", {"model": "scorer", "messages": HELLO}, "chat template"),
        ("/v1/classify", {"model": "scorer", "input": LONG}, "too long"),
    ],
)
def test_bad_requests(served, path, body, message):
    response = served.http.post(path, json={"model": "embedder"} | body)
    assert response.status_code == 400
    assert message in response.text


def test_an_unknown_model_is_a_404(served):
    error_of(served.http.post("/v1/embeddings", json={"model": "other", "input": "a"}), 404)


@pytest.mark.parametrize("machine", [[], ["--vram", "8GiB"]], ids=["cpu", "gpu"])
def test_an_encoder_can_be_planned(served, machine):
    result = CliRunner().invoke(app, ["plan", str(served.root / "embedder"), *machine], catch_exceptions=False)
    assert "an encoder has no cache" in result.output


def test_a_batch_can_embed(served, tmp_path):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS[0]}}
    (tmp_path / "in").write_text(json.dumps(line))
    arguments = ["batch", str(served.root / "embedder"), str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    close(json.loads((tmp_path / "out").read_text())["response"]["body"]["data"][0]["embedding"], served.means[0])


@pytest.mark.parametrize("command", [["bench", "speed"], ["plan", "--draft", "ngram"]])
def test_what_needs_generation_says_so(served, command):
    with pytest.raises(StokerError, match="generate"):
        CliRunner().invoke(app, [*command, str(served.root / "embedder")], catch_exceptions=False)
