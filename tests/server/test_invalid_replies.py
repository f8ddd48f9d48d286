"""A finished reply that breaks its schema is an error, however it was asked for."""

import json

import pytest

import stoker
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.server.harness import HELLO, NAME

SCHEMA = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
GOOD, BAD = {"tags": ["a", "b"]}, {"tags": ["a", "a"]}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FUNCTION = {"name": "tag", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = {"messages": HELLO, "max_tokens": 99}
# Whether the reply is a call, the route, its body, and a text that only a success has.
ROUTES = [
    (False, "/v1/chat/completions", CHAT | {"response_format": FORMAT}, '"finish_reason":"stop"'),
    (False, "/v1/chat/completions", CHAT | {"response_format": FORMAT, "tools": TOOLS}, '"finish_reason":"stop"'),
    (True, "/v1/chat/completions", CHAT | {"tools": TOOLS}, '"tool_calls"'),
    (False, "/v1/completions", {"prompt": "Go", "max_tokens": 99, "json_schema": SCHEMA}, '"finish_reason":"stop"'),
    (False, "/v1/messages", CHAT | {"output_config": {"format": FORMAT}}, '"end_turn"'),
    (True, "/v1/messages", CHAT | {"tools": [{"name": "tag", "input_schema": SCHEMA, "strict": True}]}, '"tool_use"'),
    (False, "/v1/responses", {"input": "Go", "text": {"format": FORMAT | {"name": "tags"}}}, '"status":"completed"'),
    (True, "/v1/responses", {"input": "Go", "tools": [{"type": "function", **FUNCTION}]}, '"function_call"'),
    (False, "/api/chat", {"messages": HELLO, "format": SCHEMA}, '"done":true'),
    (False, "/api/generate", {"prompt": "Go", "format": SCHEMA}, '"done":true'),
]


@pytest.fixture(scope="module")
def running():
    with scripted(CHATML_WITH_THOUGHTS, small=True) as bot, bot.serving() as served:
        yield bot, served


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("calls", "path", "body", "success"), ROUTES)
def test_no_protocol_reports_it_as_a_success(running, calls, path, body, success, stream):
    bot, served = running
    bot.say(*(bot.calls(("tag", each)) if calls else json.dumps(each) for each in (GOOD, BAD)))
    good, bad = (served.http.post(path, json={"model": NAME, "stream": stream} | body) for _ in range(2))
    assert good.status_code == 200 and success in good.text
    assert bad.status_code == (200 if stream else 422) and success not in bad.text
    assert "breaks its schema: at /tags" in bad.text


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_an_answer_that_a_stop_string_cuts_ends_for_its_length(running, tools):
    bot, served = running
    bot.say(*[json.dumps(GOOD)] * 2)
    assert bot.llm.chat(HELLO, json_schema=SCHEMA, tools=tools, stop="]").choices[0].finish_reason == "length"
    body = {"model": NAME, "messages": HELLO, "format": SCHEMA, "tools": tools, "options": {"stop": ["]"]}}
    assert served.http.post("/api/chat", json=body | {"stream": False}).json()["done_reason"] == "length"


def test_a_required_call_that_a_stop_string_cuts_ends_for_its_length(running):
    bot, _ = running
    bot.say(bot.calls(("tag", GOOD)))
    choice = bot.llm.chat(HELLO, tools=TOOLS, tool_choice="required", stop="]").choices[0]
    assert (choice.finish_reason, choice.stop_reason, list(choice.tool_calls)) == ("length", "]", [])


def test_the_python_api_raises_and_keeps_the_other_prompts_results(running):
    bot, _ = running
    bot.say(*map(json.dumps, (BAD, GOOD, BAD, BAD)))
    with pytest.raises(stoker.InvalidReplyError, match="at /tags") as caught:
        bot.llm.generate(["One", "Two"], json_schema=SCHEMA, max_tokens=99)
    assert [each and json.loads(each.text) for each in caught.value.completions] == [None, GOOD]
    with pytest.raises(stoker.InvalidReplyError):
        for delta in bot.llm.chat(HELLO, json_schema=SCHEMA, stream=True):
            assert delta.finish_reason is None
    with pytest.raises(stoker.InvalidReplyError):
        bot.llm.chat(HELLO, json_schema=SCHEMA, best_of=2)
