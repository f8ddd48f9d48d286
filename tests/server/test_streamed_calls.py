"""A long call reaches each SDK in pieces, and one that is cut off or malformed is never complete."""

import json

import anthropic
import openai
import pytest

from tests.chat.templates import source_of
from tests.scripted import scripted
from tests.server.blocks.wire import events_of, message, respond
from tests.server.harness import HELLO, NAME
from tests.server.test_tools import accumulated

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "content": {"type": "string"}}}
FUNCTION = {"name": "write", "parameters": SCHEMA}
STRICT = FUNCTION | {"strict": True}
ARGUMENTS = {"path": "a.py", "content": "".join(f'print("é {number}\\n")\n' for number in range(114))}
CHAT = {"model": NAME, "messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSES = {"model": NAME, "input": "Go", "tools": [{"type": "function", **FUNCTION}]}
MESSAGES = CHAT | {"max_tokens": 4000, "tools": [{"name": "write", "input_schema": SCHEMA}]}


@pytest.fixture(scope="module")
def running():
    with (
        scripted(source_of("own:qwen3-coder"), small=True) as bot,
        bot.serving() as served,
        anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as claude,
    ):
        yield bot, served, claude, "Writing.\n" + bot.calls(("write", ARGUMENTS))


def events(served, path, body):
    with served.http.stream("POST", path, json=body | {"stream": True}) as reply:
        return list(events_of(reply))


def test_chat_completions(running):
    bot, served, _, text = running
    bot.say(text, text)
    whole = served.client.chat.completions.create(**CHAT)
    with served.client.chat.completions.stream(**CHAT | {"tools": [CHAT["tools"][0] | {"function": STRICT}]}) as stream:
        pieces = [each.arguments_delta for each in stream if each.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = whole.choices[0].message.tool_calls
    assert whole.usage.completion_tokens > 2000 and len(pieces) > 1000
    assert "".join(pieces) == call.function.arguments == choice.message.tool_calls[0].function.arguments
    assert (json.loads(call.function.arguments), choice.finish_reason) == (ARGUMENTS, "tool_calls")


def test_responses(running):
    bot, served, _, text = running
    bot.say(text, text)
    whole = served.client.responses.create(**RESPONSES)
    with served.client.responses.stream(**RESPONSES) as stream:
        pieces = [each.delta for each in stream if each.type == "response.function_call_arguments.delta"]
        final = stream.get_final_response()
    assert len(pieces) > 1000
    assert "".join(pieces) == whole.output[1].arguments == final.output[1].arguments


def test_a_custom_tools_input(running):
    bot, served, *_ = running
    bot.say(*[bot.calls(("patch", {"input": ARGUMENTS["content"][:400]}))] * 2)
    tools = [{"type": "custom", "name": "patch"}]
    assert respond(served.client, True, tools=tools).output[0].input == ARGUMENTS["content"][:400]
    kinds = [each["type"] for each in events(served, "/v1/responses", RESPONSES | {"tools": tools})]
    assert kinds.count("response.custom_tool_call_input.delta") > 200


def test_messages(running):
    bot, _, claude, text = running
    bot.say(text, text)
    whole = message(claude, False, **MESSAGES)
    with claude.messages.stream(**MESSAGES) as stream:
        pieces = [each.partial_json for each in stream if each.type == "input_json"]
        final = stream.get_final_message()
    assert len(pieces) > 1000
    assert json.loads("".join(pieces)) == whole.content[1].input == final.content[1].input == ARGUMENTS
    assert final.stop_reason == "tool_use"


def test_a_call_that_the_limit_cuts_is_left_open(running):
    bot, served, _, text = running
    bot.say(text, text, text)
    (choice,) = accumulated(served.client, CHAT | {"max_tokens": 300}).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)

    *_, last_piece, ending, _ = events(served, "/v1/messages", MESSAGES | {"max_tokens": 300})
    assert (last_piece["delta"]["type"], ending["delta"]["stop_reason"]) == ("input_json_delta", "max_tokens")

    *_, last_piece, ending = events(served, "/v1/responses", RESPONSES | {"max_output_tokens": 300})
    assert (last_piece["type"], ending["type"]) == ("response.function_call_arguments.delta", "response.incomplete")
    assert [each["type"] for each in ending["response"]["output"]] == ["message"]


def test_a_call_that_the_model_breaks_off_ends_the_stream_with_an_error(running):
    bot, served, claude, text = running
    bot.say(*[text[:300]] * 4)
    with pytest.raises(openai.APIError, match="call of 'write' is malformed or unfinished"):
        accumulated(served.client, CHAT)
    with pytest.raises(anthropic.APIStatusError, match="malformed or unfinished"):
        message(claude, True, **MESSAGES)
    assert events(served, "/v1/responses", RESPONSES)[-1]["type"] == "response.failed"
    lines = [json.loads(each) for each in served.http.post("/api/chat", json=CHAT).iter_lines()]
    assert "".join(each["message"]["content"] for each in lines) == text[:300]  # Ollama's protocol has no pieces
