"""Tools, reasoning and structured output, through the openai client."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from stoker.engine.request import Delta, Prefilled
from stoker.server import transport
from tests.chat.templates import FORMATS, NAMES, messages_of, source_of
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.server.harness import HELLO, LEGACY_ROUTE, NAME, PATIENCE, error_of

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The weather in a city.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "get_time", "description": "The time of day."}},
]
OSLO, BERN = ("get_weather", {"city": "Oslo", "days": 2}), ("get_weather", {"city": "123"})
ANSWER = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}


@pytest.fixture(scope="module")
def running():
    with scripted(CHATML_WITH_THOUGHTS) as bot, bot.serving() as served:
        yield bot, served


def ask(running, reply, messages=HELLO, **options):
    """The whole answer, once it is known to equal the streamed one."""
    bot, served = running
    bot.say(reply, reply)
    request = {"model": NAME, "messages": messages, "max_tokens": 400} | options
    whole = served.client.chat.completions.create(**request)
    streamed = accumulated(served.client, request)
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return whole


def accumulated(client, request):
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def summary(choice):
    message = choice.message
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason


def outcome(running, reply, **options):
    return summary(ask(running, reply, **options).choices[0])


@pytest.mark.parametrize(
    "name", [each if "/" in each or "own:" in each else pytest.param(each, marks=pytest.mark.slow) for each in NAMES]
)
def test_a_round_trip_with_each_template(name):
    with scripted(source_of(name), small=True) as bot, bot.serving() as served:
        thoughts, channels = bot.model.template.abilities.reasoning, messages_of(FORMATS[name])
        ask((bot, served), "", reasoning_effort="high")
        opened = thoughts and bot.requests[-1].reasoning
        thought = "" if not opened else "Hm." + thoughts.end if opened.inside else f"{thoughts.start}Hm.{thoughts.end}"
        options = {"tools": TOOLS, "reasoning_effort": "high"}
        for choice in ("auto", "required"):
            first = ask((bot, served), thought + bot.calls(OSLO), tool_choice=choice, **options)
            assert summary(first.choices[0]) == ("Hm." if opened else None, None, [OSLO], "tool_calls")
        message = first.choices[0].message
        messages = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "-3"}]
        reply = (thoughts.answer if channels else "") + '{"ok": true}'
        second = ask((bot, served), reply, messages, tools=TOOLS, response_format=AS_JSON, reasoning_effort="none")
        assert summary(second.choices[0]) == (None, '{"ok": true}', [], "stop")
        third = ask((bot, served), "", messages, **options)
        # All but the thought that a generation prompt may open or close. A token is a byte here.
        assert third.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


@pytest.mark.parametrize(
    ("name", "reply", "prompt_end"),
    [
        (
            "own:inkling",
            "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes."
            "<|end_message|><|content_model_end_sampling|>",
            "Hello<|end_message|>",
        ),
        (
            "own:glimmer",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.<|eot|>",
            "Hello<|eot|><|start|>assistant",
        ),
    ],
)
def test_a_turn_of_several_messages_ends_at_its_own_token(name, reply, prompt_end):
    with scripted(source_of(name), small=True) as bot, bot.serving() as served:
        for options in ({}, {"tools": TOOLS}, {"extra_body": {"regex": "Yes."}}):
            assert outcome((bot, served), f"{reply}More", **options) == ("Hm.", "Yes.", [], "stop")
        assert bot.prompts[-1].endswith(prompt_end)


def test_parallel_calls_have_their_own_index_and_id_and_one_name(running):
    bot, served = running
    text = "Looking.\n" + bot.calls(OSLO, BERN)
    assert outcome(running, text, tools=TOOLS) == (None, "Looking.", [OSLO, BERN], "tool_calls")
    assert outcome(running, text, tools=TOOLS, parallel_tool_calls=False)[2] == [OSLO]
    bot.say(text)
    chunks = [*served.client.chat.completions.create(model=NAME, messages=HELLO, tools=TOOLS, stream=True)]
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(each.index, each.type, each.function.name, bool(each.function.arguments)) for each in deltas] == [
        (index, *rest) for index in (0, 1) for rest in (("function", "get_weather", False), (None, None, True))
    ]
    assert len({each.id for each in deltas if each.id}) == 2
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]


def test_each_choice_is_parsed_apart(running):
    reply = ask(running, "<think>Hm.</think>" + running[0].calls(OSLO), tools=TOOLS, n=2, logprobs=True)
    assert list(map(summary, reply.choices)) == [("Hm.", None, [OSLO], "tool_calls")] * 2


def test_a_cut_call_is_withheld_and_a_malformed_one_is_text(running):
    assert outcome(running, running[0].calls(OSLO), tools=TOOLS, max_tokens=16) == (None, None, [], "length")
    broken = '<tool_call>{"name": "get_time", </tool_call> Sorry.'
    assert outcome(running, broken, tools=TOOLS) == (None, broken, [], "stop")


def test_tool_choice_is_enforced(running):
    bot, _ = running
    named = {"type": "function", "function": {"name": "get_time"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        forced = outcome(running, "<think>No.</think>Never!", tools=TOOLS, tool_choice=choice)
        assert forced == ("No.", None, [("get_time", {})], "tool_calls")
    allowed["allowed_tools"]["mode"] = "auto"
    assert outcome(running, "Never!", tools=TOOLS, tool_choice=allowed) == (None, "Never!", [], "stop")
    assert OSLO not in outcome(running, bot.calls(OSLO), tools=TOOLS, tool_choice=allowed)[2]
    assert outcome(running, "Never!", tools=TOOLS, tool_choice="required")[2]
    with_tools = bot.prompts[-1]
    assert outcome(running, bot.calls(OSLO), tools=TOOLS, tool_choice="none")[2:] == ([], "stop")
    assert bot.prompts[-1] == with_tools


def test_tools_and_a_response_format_leave_the_model_both_ways(running):
    options = {"tools": TOOLS, "response_format": AS_JSON}
    assert outcome(running, running[0].calls(OSLO), **options)[2] == [OSLO]
    assert outcome(running, '<think>Hm {</think>{"ok": true}', **options) == ("Hm {", '{"ok": true}', [], "stop")


@pytest.mark.parametrize("keywords", [{"pattern": "(a"}, {"$ref": "#/nowhere"}, {"type": "str"}, {"maxLength": "9"}])
def test_only_a_strict_tool_can_fail_to_compile(running, keywords):
    bot, served = running
    function = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "string", **keywords}}}}
    tools = [{"type": "function", "function": function}]
    assert outcome(running, bot.calls(BERN), tools=tools, tool_choice="required")[2] == [BERN]
    function["strict"] = True
    error = error_of(
        served.http.post("/v1/chat/completions", json={"model": NAME, "messages": HELLO, "tools": tools}), 400
    )
    assert "the strict tool 'get_weather'" in error["message"] and next(iter(keywords)) in error["message"]


@pytest.mark.parametrize(
    "blank",
    [{}, "", [], {"type": "", "properties": None}, {"type": "object", "properties": [], "required": None}],
)
def test_a_blank_schema_is_a_tool_without_arguments(running, blank):
    tools = [{"type": "function", "function": {"name": "clock", "parameters": blank, "strict": True}}]
    assert outcome(running, running[0].calls(("clock", {})), tools=tools)[2] == [("clock", {})]


def test_reasoning_is_counted_and_neither_stopped_nor_unbounded(running):
    reply = ask(running, "<think>\nOne\ntwo\n</think>\n\nYes\nand more", stop="\n")
    assert summary(reply.choices[0]) == ("One\ntwo", "Yes", [], "stop")
    assert 4 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    for budget in ({"thinking_budget": 2}, {"thinking_token_budget": 2}, {"reasoning": {"max_tokens": 2}}):
        assert outcome(running, "<think>a b c d</think>", extra_body=budget)[0] == "a b"
    for switch in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, {"enable_thinking": False}):
        assert outcome(running, "Yes", extra_body=switch) == (None, "Yes", [], "stop")
        assert running[0].prompts[-1].endswith("</think>")
    ask(running, "Yes", reasoning_effort="low")
    assert running[0].requests[-1].params.thinking_budget == 2048


def test_reasoning_can_be_left_out_of_the_answer(running):
    for switch in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert outcome(running, "<think>Hm.</think>Yes", extra_body=switch) == (None, "Yes", [], "stop")


def test_a_loop_is_cut_short_and_reported_only_on_request(running):
    (choice,) = ask(running, " again" * 390, extra_body={"stop_on_loop": True}).choices
    assert (choice.finish_reason, choice.stop_reason) == ("length", "repetition_loop")
    assert outcome(running, " again" * 390)[1:] == (" again" * 390, [], "stop")


def test_text_that_began_like_a_stop_string_comes_once(running):
    for text in ("Hi Alice! Bye", "Hi Alice"):
        assert outcome(running, text, stop="Alice:")[1] == text


def test_a_broken_call_in_history_and_an_unreadable_result_do_not_end_the_session(running):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": "{"}}
    parts = [{"type": "text", "text": "Qseen"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    history = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": parts}
    assert outcome(running, "Sorry.", messages=[*HELLO, *history], tools=TOOLS)[1] == "Sorry."
    assert "Qseen\n[image_url left out" in running[0].prompts[-1]


def test_json_cannot_be_endless_whitespace(running):
    _, text, _, finish = outcome(running, "{" + " \n" * 300, response_format={"type": "json_object"})
    assert (isinstance(json.loads(text), dict), finish) == (True, "stop")


def test_an_oversized_max_tokens_is_clamped():
    with scripted(context=64) as bot, bot.serving() as served:
        reply = ask((bot, served), "word " * 100, max_tokens=10**6)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (64, "length")


def test_heartbeats_go_on_while_a_call_is_being_written(running, monkeypatch):
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    body = {"model": NAME, "messages": HELLO, "tools": TOOLS, "stream": True}
    with (
        running[0].serving(stalled=True) as served,
        served.http.stream("POST", "/v1/chat/completions", json=body) as reply,
    ):
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        sink(Prefilled(0))
        sink(Delta(0, 5, '<tool_call>{"name": "get_time"'))
        lines = filter(None, reply.iter_lines())
        next(line for line in lines if line.startswith("data:"))
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        sink(Delta(0, 5, "}</tool_call>", finish_reason="stop"))
        assert '"finish_reason":"tool_calls"' in list(lines)[-2]


def test_the_python_api_calls_tools_reasons_and_takes_constraints(running):
    bot, _ = running
    bot.say(*["<think>Hm.</think>" + bot.calls(OSLO)] * 2, '<think>So.</think>{"ok": true} and on', "Maybe")
    (choice,) = bot.llm.chat(HELLO, tools=TOOLS).choices
    (call,) = choice.tool_calls
    assert (choice.reasoning, (call.name, json.loads(call.arguments)), choice.finish_reason) == (
        "Hm.",
        OSLO,
        "tool_calls",
    )
    deltas = list(bot.llm.chat(HELLO, tools=TOOLS, stream=True))
    assert [each.arguments for delta in deltas for each in delta.tool_calls] == [call.arguments]
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-3"}]
    assert bot.llm.chat(messages, tools=TOOLS, json_schema=ANSWER).text == '{"ok": true}'
    assert bot.calls(OSLO) in bot.prompts[-1]
    assert bot.llm.chat(HELLO, choices=["yes", "no"], thinking=False).text in ("yes", "no")


def test_the_reasoning_field_can_be_renamed(running):
    with running[0].serving(reasoning_field="reasoning") as served:
        message = ask((running[0], served), "<think>Hm.</think>Yes").choices[0].message
    assert message.model_extra == {"reasoning": "Hm."}


@LEGACY_ROUTE
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, "{}"),
        ({"guided_json": json.dumps({"const": 7})}, "7"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"choices": ["only"]}, "only"),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "a{3}"}, "aaa"),
        ({"grammar": 'root ::= "a" "b"'}, "ab"),
        ({"structured_outputs": {"grammar": 'start: "ab"'}}, "ab"),
    ],
)
def test_each_spelling_of_a_constraint_binds_the_answer_alone(running, fields, expected):
    bot, served = running
    for tools in (openai.omit, TOOLS):
        thought, text, *_ = outcome(running, f"<think>Free.</think>{expected} and on", tools=tools, extra_body=fields)
        assert (thought, text) == ("Free.", expected)
    bot.say(f"{expected} and on")
    assert served.client.completions.create(model=NAME, prompt="Go", extra_body=fields).choices[0].text == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "tools[0].function.parameters"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "grammar": "b"}, "grammar"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": ANSWER}}, "response_format.json_schema.schema"),
        ({"tools": TOOLS, "response_format": {"type": "json_object", "schema": {"type": "odd"}}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required", "min_tokens": 3}, "min_tokens"),
    ],
)
def test_a_bad_request_names_its_field(running, fields, param):
    error = error_of(
        running[1].http.post("/v1/chat/completions", json={"model": NAME, "messages": HELLO, **fields}), 400
    )
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_granite_calls_a_tool_and_uses_its_result(granite_served, stream):
    def create(messages, **options):
        options |= {"model": NAME, "messages": messages, "tools": TOOLS[:1], "temperature": 0, "max_tokens": 60}
        client = granite_served.client
        return accumulated(client, options) if stream else client.chat.completions.create(**options)

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = create(messages)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("get_weather", "Oslo")
    assert first.choices[0].finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}
    second = create([*messages, first.choices[0].message, result])
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    forced = create([{"role": "user", "content": "Write a poem on Oslo."}], tool_choice="required")
    assert {each.function.name for each in forced.choices[0].message.tool_calls} == {"get_weather"}
