import json

import openai
import pydantic
import pytest

from tests.server.blocks.wire import ASKED, AWKWARD, BODIES, CITY, DANGLING, QUESTION, respond
from tests.server.harness import NAME, error_of

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "Z"'}}
THOUGHT = "<think>Let me see.</think>Cold."


def test_text_has_the_sdks_own_shape(bot, client, streamed):
    bot.say("Très froid 🥶")
    response = respond(client, streamed, instructions="Be brief.", temperature=0.5, metadata={"a": "b"})
    openai.types.responses.Response.model_validate(response.model_dump(warnings=False))
    assert (response.output_text, response.status, response.temperature) == ("Très froid 🥶", "completed", 0.5)
    assert response.usage.input_tokens == len(bot.requests[-1].prompt)
    assert bot.prompts[-1].startswith("<|im_start|>system\nBe brief.")
    count = client.responses.input_tokens.count(model=NAME, input=QUESTION, instructions="Be brief.")
    assert count.input_tokens == response.usage.input_tokens


def test_a_stream_ends_as_open_responses_asks(http):
    assert http.post("/v1/responses", json=BODIES["/v1/responses"] | {"stream": True}).text.endswith("data: [DONE]\n\n")


def test_parallel_calls_and_their_results_reuse_the_whole_turn(bot, client, streamed):
    odd = "</tool_call>\n"
    bot.say("Looking.\n" + bot.calls(("weather", {"city": "Oslo"}), ("weather", {"city": odd})), "Cold.")
    first = respond(client, streamed, tools=[WEATHER])
    _, *calls = first.output
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Oslo", odd]
    parts = [{"type": "input_text", "text": "Zrain"}, {"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": calls[1].call_id, "output": parts},
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Zsnow"},
    ]
    history = [*ASKED, *(each.to_dict() for each in first.output), *results]
    second = respond(client, streamed, tools=[WEATHER], input=history)
    assert bot.prompts[-1].index("Zsnow") < bot.prompts[-1].index("Zrain\n[input_image left out")
    assert first.usage.total_tokens - 1 <= second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


def test_codexs_tools_are_flattened_and_mapped_back(bot, client, streamed):
    space = {"type": "namespace", "name": "mcp__sky__", "description": "Zabout", "tools": [WEATHER]}
    tools = [PATCH, space, {"type": "web_search"}, {"type": "function", "name": "awkward", "parameters": AWKWARD}]
    extras = {
        "prompt_cache_key": "k",
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {}},
    }
    bot.say(bot.calls(("patch", {"input": '+ "a"\n'}), ("mcp__sky__weather", {"city": "Oslo"})))
    first = respond(client, streamed, tools=tools, reasoning={"summary": "auto"}, **extras)
    patch, weather = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "mcp__sky__", "weather")
    assert [tool.type for tool in first.tools] == ["custom", "namespace", "function"]
    assert "Zabout" in bot.prompts[-1] and "Lark grammar" in bot.prompts[-1] and "web_search" not in bot.prompts[-1]
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Zdone"}
    second = respond(client, streamed, tools=tools, previous_response_id=first.id, input=[result])
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert "Zdone" in bot.prompts[-1]


def test_a_named_tool_is_forced_and_a_regex_binds_its_input(bot, client):
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
    }
    bot.say("No.")
    (call,) = respond(client, False, tools=[WEATHER, digits], tool_choice={"type": "custom", "name": "pin"}).output
    assert (call.name, len(call.input), call.input.isdigit()) == ("pin", 3, True)


@pytest.mark.parametrize("holder", ["content", "summary"])
def test_reasoning_is_an_item_that_comes_back_by_any_of_its_fields(bot, client, streamed, holder):
    bot.say(THOUGHT)
    reasoning = {"summary": "auto"} if holder == "summary" else {}
    first = respond(client, streamed, reasoning=reasoning, include=["reasoning.encrypted_content"])
    thought, answer = (each.to_dict() for each in first.output)
    assert (thought[holder][0]["text"], first.output_text) == ("Let me see.", "Cold.")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    forms = [{"type": "reasoning", field: thought[field]} for field in (holder, "encrypted_content")]
    for form in (*forms, {"type": "item_reference", "id": thought["id"]}):
        respond(client, False, input=[*ASKED, form, answer, *ASKED])
        assert THOUGHT in bot.prompts[-1]


def test_a_schema_binds_the_answer_and_leaves_reasoning_free(bot, client):
    class Place(pydantic.BaseModel):
        city: str

    bot.say('<think>Not JSON.</think>{"city": "Oslo", "extra": 1}')
    response = client.responses.parse(model=NAME, input=QUESTION, text_format=Place)
    assert (response.output[0].content[0].text, response.output_parsed.city[:4]) == ("Not JSON.", "Oslo")


def test_logprobs_cover_the_answer(bot, client, streamed):
    bot.say(THOUGHT)
    (part,) = respond(client, streamed, include=["message.output_text.logprobs"], top_logprobs=1).output[1].content
    assert "".join(each.token for each in part.logprobs) == "Cold."
    assert all(len(each.top_logprobs) == 1 for each in part.logprobs)


def test_a_cut_call_is_incomplete_and_a_broken_one_in_history_is_rendered(bot, client, streamed):
    bot.say(bot.calls(("weather", {"city": "Oslo"})))
    cut = respond(client, streamed, tools=[WEATHER], max_output_tokens=9)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "function_call" not in [each.type for each in cut.output]
    broken = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{"}
    result = {"type": "function_call_output", "call_id": "c", "output": "bad"}
    assert respond(client, streamed, tools=[WEATHER], input=[*ASKED, broken, result]).status == "completed"


def test_a_chain_keeps_turns_but_not_instructions_and_outlives_its_start(bot, client, streamed):
    bot.say("Zone", "Ztwo")
    first = respond(client, streamed, instructions="Zrule")
    assert client.responses.retrieve(first.id).output_text == "Zone"
    second = respond(client, streamed, previous_response_id=first.id, input="Zmore")
    client.responses.delete(first.id)
    respond(client, streamed, previous_response_id=second.id, input="Zlast")
    assert [bot.prompts[-1].count(each) for each in ("Zrule", QUESTION, "Zone", "Zmore", "Ztwo")] == [0, 1, 1, 1, 1]
    for gone in (first.id, respond(client, streamed, store=False).id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError, match="not found") as refusal:
            respond(client, streamed, previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"


def test_the_store_drops_the_least_recently_used(bot):
    with bot.serving(response_store_size=5000) as served:
        first, second = (respond(served.client, False, input="a " * 500).id for _ in range(2))
        served.client.responses.retrieve(first)
        third = respond(served.client, False, input="a " * 500).id
        too_large = respond(served.client, False, input="a " * 2500)
        found = [served.http.get(f"/v1/responses/{each}").status_code for each in (first, second, third, too_large.id)]
    assert (found, too_large.store) == ([200, 404, 200, 404], False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": None}, "model"),
        ({"input": None}, "input"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [WEATHER | {"parameters": DANGLING, "strict": True}]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_names_its_field(http, fields, param):
    error = error_of(http.post("/v1/responses", json=BODIES["/v1/responses"] | {"stream": True} | fields), 400)
    assert error["param"] == param


@pytest.mark.slow
def test_a_round_trip_on_granite(granite_served, streamed):
    tools = [WEATHER | {"name": "get_weather", "description": "Get the current weather in a city."}]
    settings = {"tools": tools, "temperature": 0, "max_output_tokens": 60}
    first = respond(granite_served.client, streamed, **settings)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17}'}
    second = respond(granite_served.client, streamed, previous_response_id=first.id, input=[result], **settings)
    assert "17" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
