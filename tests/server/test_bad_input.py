import pytest

from tests.server.harness import HELLO, NAME, error_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"model": NAME, "messages": HELLO}, TEXT: {"prompt": "Hello"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"model": None}, "model"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"echo": True}, "echo"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, "prompt"),
        (TEXT, {"prompt": [[1], [10**9]], "echo": True}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [2**70]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 5000}, "prompt"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": 10**9}, "n"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"stop": [1]}, "stop[0]"),
        (TEXT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"1": "up"}}, "logit_bias"),
        (TEXT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (TEXT, {"echo": True, "logprobs": 10**6}, "logprobs"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 3, "n": 4}, "best_of"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(http, path, fields, param, stream):
    error = error_of(http.post(path, json=VALID[path] | fields | {"stream": stream}), 400)
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
)
def test_bad_token_requests(http, path, body, param):
    assert error_of(http.post(path, json=body), 400)["param"] == param


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"top_p": NaN}', b"[" * 100_000],
    ids=["empty", "cut", "array", "latin-1", "nan", "deep"],
)
def test_a_body_that_is_not_a_json_object(http, body):
    assert error_of(http.post(TEXT, content=body), 400)["code"] == "invalid_json"


def test_a_long_prompt_gets_both_counts(http, llm):
    messages = [{"role": "user", "content": " word" * llm.max_model_len}]
    count = http.post("/tokenize", json={"messages": messages}).json()["count"]
    error = error_of(http.post(CHAT, json={"model": NAME, "messages": messages, "stream": True}), 400)
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")
    assert str(count) in error["message"]
    assert str(llm.max_model_len) in error["message"]


def test_a_huge_prompt_is_judged_by_its_start(http):
    error = error_of(http.post(TEXT, json={"prompt": " word" * 3_000_000}), 400)
    assert error["code"] == "context_length_exceeded"
    assert "in its first" in error["message"]


def test_another_model(http):
    assert error_of(http.post(TEXT, json={"prompt": "a", "model": "other"}), 404)["code"] == "model_not_found"
