"""`best_of` by likelihood, in the Python API and in every protocol."""

import json
from statistics import fmean

import pytest

import stoker
from stoker.errors import RequestError
from tests.server.harness import HELLO, NAME, PATIENCE, error_of, serving
from tests.tiny import save_tiny

SAMPLING = {"seed": 3, "temperature": 1.0, "max_tokens": 12, "regex": "[a-d]{3,12}"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"))
    with stoker.LLM(folder, threads=1, prefix_cache=False, kv_cache_memory="64MiB") as llm:
        yield llm


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as served:
        yield served


def likelihood(choice):
    return fmean(each.logprob for each in choice.logprobs)


def ranked(ask, prompt, **sampling):
    samples = ask(prompt, n=6, logprobs=0, **sampling).choices
    best = sorted(samples, key=likelihood, reverse=True)
    assert best[0].text != samples[0].text
    return best


def test_the_likeliest_of_the_samples_are_kept_from_one_prefill(tiny):
    expected, before = ranked(tiny.generate, "Hello", **SAMPLING), tiny._model.engine.stats()
    result = tiny.generate("Hello", best_of=6, n=2, **SAMPLING)
    assert tiny._model.engine.stats().prompt_tokens - before.prompt_tokens == len(result.prompt_token_ids)
    assert [(each.text, each.logprobs) for each in result.choices] == [(each.text, None) for each in expected[:2]]
    assert [each.score for each in (*result.choices, *result.discarded)] == list(map(likelihood, expected))
    assert tiny.generate("Hello", best_of=6, logprobs=0, **SAMPLING).choices[0].logprobs == expected[0].logprobs


def test_a_stream_gives_the_winner_and_other_prompts_are_left_alone(tiny):
    params = [stoker.SamplingParams(best_of=6, **SAMPLING), stoker.SamplingParams(n=2, best_of=2, **SAMPLING)]
    texts = {}
    for step in tiny.generate(["Hello", "Bye"], params, stream=True):
        key = step.prompt_index, step.choice_index
        texts[key] = texts.get(key, "") + step.text
    first, second = tiny.generate("Bye", n=2, **SAMPLING).choices
    assert texts == {
        (0, 0): ranked(tiny.generate, "Hello", **SAMPLING)[0].text,
        (1, 0): first.text,
        (1, 1): second.text,
    }


@pytest.mark.parametrize("best_of", [0, 1, 129, "3", 2.5])
def test_a_bad_count_is_refused(tiny, best_of):
    with pytest.raises(RequestError, match="best_of"):
        tiny.generate("Hello", n=2, best_of=best_of)


def test_openais_routes_give_scores_and_count_every_sample(tiny, server):
    for path, ask, field, prompt in [
        ("/v1/chat/completions", tiny.chat, "messages", HELLO),
        ("/v1/completions", tiny.generate, "prompt", "Hello"),
    ]:
        expected = ranked(ask, prompt, **SAMPLING)
        body = server.http.post(path, json={"model": NAME, field: prompt, "best_of": 6, "n": 2, **SAMPLING}).json()
        got = [
            (each["index"], each.get("text") or each["message"]["content"], each["score"]) for each in body["choices"]
        ]
        assert got == [(index, each.text, likelihood(each)) for index, each in enumerate(expected[:2])]
        assert body["choices"][0]["logprobs"] is None
        assert body["usage"]["completion_tokens"] == sum(len(each.token_ids) for each in expected)
    many = {"prompt": ["a"] * 64, "best_of": 128}
    assert "best_of = 128" in error_of(server.http.post("/v1/completions", json=many), 400)["message"]


def text_in(data):
    """Of a stream's frame, in any protocol."""
    if choices := data.get("choices"):
        return choices[0]["delta"].get("content") or ""
    if data.get("type") == "response.output_text.delta":
        return data["delta"]
    if data.get("type") == "content_block_delta":
        return data["delta"]["text"]
    return "" if "type" in data else data.get("message", {}).get("content", "")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_every_protocol_streams_the_winner(tiny, server, path):
    plain = {"seed": 5, "temperature": 1.0, "max_tokens": 8}
    body = {"input" if "responses" in path else "messages": HELLO, "best_of": 6, **plain}
    if path == "/api/chat":
        body = {"messages": HELLO, "options": {"best_of": 6, "seed": 5, "temperature": 1.0, "num_predict": 8}}
    lines = server.http.post(path, json={"model": NAME, "stream": True, **body}).raise_for_status().content.split(b"\n")
    frames = [json.loads(data) for line in lines if (data := line.removeprefix(b"data: ")).startswith(b"{")]
    assert "".join(map(text_in, frames)) == ranked(tiny.chat, HELLO, **plain)[0].text


def test_a_client_that_leaves_aborts_the_samples(tiny):
    with serving(tiny, stalled=True) as served:
        body = {"model": NAME, "messages": HELLO, "best_of": 3, "stream": True}
        with served.http.stream("POST", "/v1/chat/completions", json=body):
            request, _ = served.engine.submitted.get(timeout=PATIENCE)
        assert (request.params.n, served.engine.aborted.get(timeout=PATIENCE)) == (3, request.id)
