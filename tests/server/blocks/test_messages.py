import json

import anthropic
import pytest

from tests.scripted import scripted, template
from tests.server.blocks.wire import ASKED, AWKWARD, BODIES, CITY, DANGLING, message
from tests.server.harness import NAME

WEATHER = {"name": "weather", "input_schema": CITY}
THINKING = {"type": "adaptive"}
THOUGHT = "<think>Question: how cold?</think>Cold."


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.cache_creation_input_tokens


def turn(reply):
    return {"role": "assistant", "content": [block.to_dict() for block in reply.content]}


def test_text_and_a_cached_token_is_counted_once(bot, claude, streamed):
    bot.say("Très froid 🥶")
    system = f"Be brief, {streamed}."
    first, second = (message(claude, streamed, system=system) for _ in range(2))
    anthropic.types.Message.model_validate(first.model_dump())
    assert (first.content[0].text, first.stop_reason, first.stop_sequence) == ("Très froid 🥶", "end_turn", None)
    counted = claude.messages.count_tokens(model=NAME, messages=ASKED, system=system).input_tokens
    assert prompt_tokens(first) == prompt_tokens(second) == counted == len(bot.requests[-1].prompt)
    assert second.usage.input_tokens == 1


@pytest.mark.parametrize(
    ("said", "text", "reason", "matched"),
    [
        ("Hi Alice: bye", "Hi ", "stop_sequence", "Alice:"),
        ("Hi Alice! Alice", "Hi Alice! Alice", "end_turn", None),
        (THOUGHT, "Cold.", "end_turn", None),
    ],
)
def test_stop_sequences_apply_to_the_answer(bot, claude, streamed, said, text, reason, matched):
    bot.say(said)
    reply = message(claude, streamed, stop_sequences=["Question:", "Alice:"], thinking=THINKING)
    assert (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == (text, reason, matched)


def test_parallel_calls_and_their_results(bot, claude, streamed):
    odd = "</tool_call>\n"
    tools = [WEATHER, {"name": "awkward", "input_schema": AWKWARD}, {"type": "web_search_20250305", "name": "search"}]
    bot.say("<think>Hm.</think>Looking.\n" + bot.calls(("weather", {"city": "Oslo"}), ("weather", {"city": odd})))
    first = message(claude, streamed, tools=tools, thinking=THINKING)
    _, _, oslo, other = first.content
    assert (first.stop_reason, oslo.input, other.input) == ("tool_use", {"city": "Oslo"}, {"city": odd})
    results = [
        {"type": "tool_result", "tool_use_id": other.id, "content": "Zunknown", "is_error": True},
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "image", "source": {}}]},
        {"type": "text", "text": "Zreminder"},
    ]
    history = [*ASKED, turn(first), {"role": "user", "content": results}]
    second = message(claude, streamed, tools=tools, thinking=THINKING, messages=history)
    places = [bot.prompts[-1].index(each) for each in ("[image left out", "Error: Zunknown", "Zreminder")]
    assert places == sorted(places)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) + first.usage.output_tokens - 1


def test_tool_choice(bot, claude):
    tools = [WEATHER, {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}]
    both = bot.calls(("weather", {"city": "Oslo"}), ("clock", {}))
    for choice, said, names in [
        ({"type": "tool", "name": "clock"}, "No.", ["clock"]),
        ({"type": "any", "disable_parallel_tool_use": True}, both, ["weather"]),
        ({"type": "none"}, both, []),
    ]:
        bot.say(said)
        reply = message(claude, False, tools=tools, tool_choice=choice)
        assert [block.name for block in reply.content if block.type == "tool_use"] == names


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Question: how cold?"), ("omitted", "")])
def test_thinking_comes_back_whether_or_not_it_is_shown(bot, claude, streamed, display, shown):
    bot.say(THOUGHT)
    reply = message(claude, streamed, thinking={"type": "enabled", "budget_tokens": 99, "display": display})
    assert (reply.content[0].thinking, reply.content[1].text) == (shown, "Cold.")
    assert bot.requests[-1].params.thinking_budget == 99
    message(claude, streamed, messages=[*ASKED, turn(reply), *ASKED])
    assert THOUGHT in bot.prompts[-1]
    assert bot.prompts[-1].endswith("<think></think>"), "thinking is off unless it is asked for"


def test_a_schema_binds_the_answer_and_leaves_thinking_free(bot, claude, streamed):
    bot.say('<think>Not JSON.</think>Sure! {"city": "Oslo"}')
    form = {"type": "json_schema", "schema": CITY | {"additionalProperties": False}}
    thought, answer = message(claude, streamed, thinking=THINKING, output_config={"format": form}).content
    assert (thought.thinking, list(json.loads(answer.text))) == ("Not JSON.", ["city"])


def test_a_prefill_is_continued_and_documents_are_read(bot, claude):
    document = {"type": "document", "title": "Ztitle", "source": {"type": "text", "data": "Zbody"}}
    message(
        claude, False, messages=[{"role": "user", "content": [document]}, {"role": "assistant", "content": "It is"}]
    )
    assert "Ztitle\nZbody" in bot.prompts[-1] and bot.prompts[-1].endswith("assistant\nIt is")


def test_a_reply_says_which_limit_cut_it(bot, claude, streamed):
    bot.say(bot.calls(("weather", {"city": "Oslo"})), "word " * 200)
    cut = message(claude, streamed, tools=[WEATHER], max_tokens=9)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["text"])
    assert message(claude, streamed, system=" a" * 4000).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_claude_codes_billing_line_and_later_system_messages_keep_the_cache(name):
    with scripted(template(name), small=True) as bot, bot.serving() as served:
        history, before = list(ASKED), 0
        for step in range(3):
            history.append({"role": "system", "content": f"Znote{step}"})
            texts = (f"x-anthropic-billing-header: cch={step};", "You are an agent.")
            system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
            body = BODIES["/v1/messages"] | {"system": system, "messages": history, "tools": [WEATHER]}
            bot.say(bot.calls(("weather", {"city": "Oslo"})))
            reply = served.http.post("/v1/messages?beta=true", json=body).raise_for_status().json()
            assert reply["usage"]["cache_read_input_tokens"] >= before
            assert f"Znote{step}" in bot.prompts[-1] and "billing" not in bot.prompts[-1]
            before = len(bot.requests[-1].prompt) - len("\n<think>\n\n</think>\n\n")
            result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": "Cold."}
            history += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]


def test_models_are_listed_in_anthropics_form(claude):
    (card,) = claude.models.list()
    assert (card.id, card.type, card.max_input_tokens) == (NAME, "model", 4096)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        message(claude, False, model="claude-x")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0]"),
        ({"tools": [{"name": "awkward", "input_schema": DANGLING, "strict": True}]}, "awkward"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_a_bad_request_names_its_cause(http, fields, cause):
    response = http.post("/v1/messages", json=BODIES["/v1/messages"] | {"stream": True} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert cause in body["error"]["message"]


@pytest.mark.slow
def test_a_round_trip_on_granite(granite_served, streamed):
    tools = [WEATHER | {"name": "get_weather", "description": "Get the current weather in a city."}]
    settings = {"tools": tools, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=granite_served.url, api_key="none", max_retries=0) as claude:
        first = message(claude, streamed, **settings)
        (call,) = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 17}'}
        history = [*ASKED, turn(first), {"role": "user", "content": [result]}]
        second = message(claude, streamed, messages=history, **settings)
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
    assert "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)
