import dataclasses
import math

import pytest

from stoker.engine.request import Logprob, SamplingParams
from stoker.server.protocols.openai.logprobs import chat_logprobs
from tests.server.harness import LEGACY_ROUTE, NAME, serving

pytestmark = LEGACY_ROUTE

PROMPT = "The capital of France is"


def test_every_sampling_field_reaches_the_engine(llm):
    fields = {
        "max_tokens": 2,
        "min_tokens": 1,
        "n": 2,
        "temperature": 0.5,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.1,
        "seed": 3,
    }
    fields |= {"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "logit_bias": {5: -1.0}}
    fields |= {"stop": ["x"], "stop_token_ids": [7], "ignore_eos": True, "skip_special_tokens": False}
    fields |= {"logprobs": 1, "prompt_logprobs": 2, "best_of": 2, "penalty_window": 8}
    others = {"json_schema", "regex", "choices", "grammar", "thinking_budget", "stop_on_loop"}
    assert set(fields) | others == {field.name for field in dataclasses.fields(SamplingParams)}
    with serving(llm) as served:
        served.http.post("/v1/completions", json={"prompt": PROMPT, **fields}).raise_for_status()
        assert served.engine.submitted.get_nowait()[0].params == SamplingParams(**fields)


def test_sixteen_tokens_by_default(client):
    reply = client.completions.create(model=NAME, prompt=PROMPT, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_several_prompts_as_text_or_ids(client, llm):
    prompts, options = [PROMPT, "One, two,"], {"n": 2, "seed": 1, "temperature": 1.0, "max_tokens": 3}
    expected = [choice.text for each in llm.generate(prompts, **options) for choice in each.choices]
    ids = [llm.tokenize(prompt) for prompt in prompts]
    for prompt in (prompts, ids):
        reply = client.completions.create(model=NAME, prompt=prompt, **options)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("as_ids", [False, True])
def test_scoring_a_text(client, llm, as_ids):
    ids = llm.tokenize(PROMPT)
    reply = client.completions.create(model=NAME, prompt=ids if as_ids else PROMPT, echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply.choices
    expected = llm.generate(PROMPT, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    assert (choice.text, reply.usage.completion_tokens) == (PROMPT, 0)
    assert choice.logprobs.tokens == ["The", " capital", " of", " France", " is"]
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21]
    assert choice.logprobs.token_logprobs == [each and each.logprob for each in expected]
    assert choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[3][" France"] == expected[3].logprob


def test_offsets_count_characters(client):
    reply = client.completions.create(
        model=NAME, prompt="é 🦩 one two", echo=True, logprobs=0, max_tokens=3, temperature=0
    )
    (choice,) = reply.choices
    assert any(token.startswith("bytes:") for token in choice.logprobs.tokens)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "1, 2, 3,", "temperature": 0, "stop": [", 6", " 4x"]},
        {"prompt": "🙂你好🙂你好🙂你好", "temperature": 0},
        {"prompt": [PROMPT, "Once"], "temperature": 1.5, "n": 2, "seed": 9, "echo": True},
    ],
)
def test_streamed_equals_unstreamed(client, options):
    request = dict(model=NAME, max_tokens=11, logprobs=2, **options)
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    for choice in client.completions.create(**request).choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for piece in own for value in getattr(piece.logprobs, name)] == values


def test_a_stop_string_is_reported_and_left_out(client):
    (choice,) = client.completions.create(model=NAME, prompt="1, 2, 3,", temperature=0, stop=", 6").choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 4, 5", "stop", ", 6")


def test_an_impossible_token_has_a_finite_logprob(llm):
    (entry,) = chat_logprobs(llm._model.tokenizer, [Logprob(5, -math.inf, ((6, -math.inf),))])["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999.0


def test_a_reply_with_no_length_of_its_own_ends_at_the_bound(served, monkeypatch):
    monkeypatch.setattr("stoker.server.reply_size.MAX_REPLY_LOGPROBS", 24)
    body = {"model": NAME, "prompt": "One", "max_tokens": -1, "n": 2, "logprobs": 2, "ignore_eos": True}
    choices = served.http.post("/v1/completions", json=body).json()["choices"]
    assert [(len(each["logprobs"]["tokens"]), each["finish_reason"]) for each in choices] == [(4, "length")] * 2
