import openai
import pytest

from tests.server.harness import HELLO, NAME, error_of


def test_models(client, llm):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == (NAME, llm.max_model_len)
    assert client.models.retrieve(NAME) == card
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_tokenize_and_back(http, llm):
    text = "Héllo 🙂 <|im_end|>"
    reply = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"]) == (llm.tokenize(text), len(reply["token_strs"]))
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}


def test_tokenize_a_conversation(http, llm):
    tokens = http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert tokens == llm.chat(HELLO, max_tokens=0).prompt_token_ids


def test_unknown_routes_and_methods(http):
    assert "/v1/nothing" in error_of(http.get("/v1/nothing"), 404)["message"]
    response = http.get("/v1/completions")
    assert error_of(response, 405)
    assert response.headers["allow"] == "POST"
