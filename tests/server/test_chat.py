import pytest

from tests.server.harness import HELLO, NAME


def test_an_answer(client, llm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=NAME, messages=messages, temperature=0, max_completion_tokens=40)
    expected = llm.chat(messages, temperature=0, max_tokens=40)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.content, choice.message.role, choice.finish_reason) == (expected.text, "assistant", "stop")
    assert (reply.object, reply.model) == ("chat.completion", NAME)
    counts = len(expected.prompt_token_ids), len(expected.choices[0].token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Count from one to ten.", {"temperature": 0, "stop": [", 3", "three", "never"]}),
        ("Repeat this: 你好世界 🙂🙂", {"temperature": 0}),
        ("Tell me a story.", {"temperature": 1.5, "n": 3, "seed": 4, "stop": "e "}),
    ],
)
def test_streamed_equals_unstreamed(client, text, options):
    request = dict(model=NAME, messages=[{"role": "user", "content": text}], max_tokens=16, **options)
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [entry for each in own if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert {chunk.usage for chunk in chunks} == {None}
    assert {chunk.id for chunk in chunks} == {last.id}


def test_logprobs(client):
    reply = client.chat.completions.create(
        model=NAME, messages=HELLO, temperature=0, max_tokens=3, logprobs=True, top_logprobs=32
    )
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == reply.choices[0].message.content
    for entry in entries:
        assert len(entry.top_logprobs) == 32
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_the_next_turn_reuses_the_last(client):
    messages = [{"role": "user", "content": "Say something about the sea. " * 8}]
    first = client.chat.completions.create(model=NAME, messages=messages, max_tokens=2)
    messages += [first.choices[0].message.model_dump(), {"role": "user", "content": "More."}]
    second = client.chat.completions.create(model=NAME, messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens // 2


def test_continuing_the_final_message(client):
    messages = [*HELLO, {"role": "assistant", "content": "One, two, three,"}]
    reply = client.chat.completions.create(
        model=NAME, messages=messages, temperature=0, max_tokens=1, extra_body={"continue_final_message": True}
    )
    assert reply.choices[0].message.content == " four"


def test_prompt_logprobs(http):
    reply = http.post(
        "/v1/chat/completions", json={"model": NAME, "messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1}
    ).json()
    first, *rest = reply["prompt_logprobs"]
    assert (first, len(rest)) == (None, reply["usage"]["prompt_tokens"] - 1)
    assert all(next(iter(entry.values()))["rank"] == 1 for entry in rest)


def test_harmless_fields_are_tolerated(http):
    harmless = {"user": "u", "store": False, "metadata": {}, "tools": [], "tool_choice": "auto", "best_of": 1.0}
    harmless |= {"response_format": {"type": "text"}, "temperature": None, "n": None, "stream": None, "novelty": 1}
    assert (
        http.post(
            "/v1/chat/completions", json={"model": NAME, "messages": HELLO, "max_tokens": 1, **harmless}
        ).status_code
        == 200
    )
