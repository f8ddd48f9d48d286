"""Tools that the client runs, and the ways in which Anthropic's SDK changes a conversation."""

from typing import get_args

import anthropic
import openai
import pydantic
import pytest
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool
from anthropic.types.beta import BetaMemoryTool20250818Command, BetaToolUnionParam
from openai.types.responses import ResponseOutputItem, ToolParam
from typing_extensions import get_type_hints

from stoker.server.protocols.anthropic.client_tools import CLIENT_TOOLS
from tests.server.blocks.wire import ASKED, BODIES, CITY, QUESTION, respond
from tests.server.harness import NAME
from tests.server.test_known_fields import hints_of, objects_in

WEATHER = {"name": "weather", "input_schema": CITY}
ANSWERED = {"role": "assistant", "content": "Cold."}
HOSTED = (
    "web_",
    "code_",
    "advisor",
    "tool_search",
    "mcp",
    "file_search",
    "image_gen",
    "programmatic",
    "clock",
    "video",
)


def prompt_of(bot, http, path="/v1/messages", **fields):
    response = http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 200, response.text
    return bot.prompts[-1]


def test_the_tool_runner_keeps_the_whole_conversation(bot, claude, streamed, tmp_path):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Zsnow in {city}"

    note = {"command": "create", "path": "/memories/a.md", "file_text": "Znote"}
    bot.say(bot.calls(("weather", {"city": "Oslo"})), bot.calls(("memory", note)), "It snows.")
    tools = [weather, BetaLocalFilesystemMemoryTool(base_path=str(tmp_path))]
    runner = claude.beta.messages.tool_runner(model=NAME, max_tokens=200, messages=ASKED, tools=tools, stream=streamed)
    assert runner.until_done().content[0].text == "It snows."
    places = [bot.prompts[-1].index(each) for each in ('"name": "memory"', QUESTION, "Zsnow in Oslo", "Znote")]
    assert places == sorted(places)
    assert (tmp_path / "memories/a.md").read_text() == "Znote"


@pytest.mark.parametrize(("path", "union"), [("/v1/messages", BetaToolUnionParam), ("/v1/responses", ToolParam)])
def test_only_the_vendors_own_tools_are_left_out(bot, http, path, union):
    bare, refused = prompt_of(bot, http, path), set()
    for hints in map(get_type_hints, objects_in(union)):
        kind, name = get_args(hints["type"])[0], get_args(hints.get("name"))
        if isinstance(kind, str) and kind not in ("custom", "function", "namespace"):
            tool = {"type": kind, "name": name[0]} if name else {"type": kind}
            response = http.post(path, json=BODIES[path] | {"tools": [tool]})
            if response.status_code == 400 and kind in response.text:
                refused.add(kind.partition("_")[0])
            else:
                assert (response.status_code, bot.prompts[-1] == bare) == (200, kind.startswith(HOSTED)), kind
    assert refused <= {"browser", "computer"}


def test_the_memory_tools_schema_has_the_sdks_commands_and_arguments():
    commands = list(map(hints_of, objects_in(BetaMemoryTool20250818Command)))
    properties = CLIENT_TOOLS["memory"]({}, "20250818").parameters["properties"]
    assert set(properties) == {name for each in commands for name in each}
    assert set(properties["command"]["enum"]) == {get_args(each["command"])[0] for each in commands}


def test_a_system_message_is_cleared_or_only_sets_the_effort(bot, http):
    passing = {"role": "system", "content": "Zonce", "clear_at": "next_user_message"}
    assert "Zonce" in prompt_of(bot, http, messages=[*ASKED, passing])
    assert "Zonce" not in prompt_of(bot, http, messages=[*ASKED, passing, ANSWERED, *ASKED])
    expected = prompt_of(bot, http, output_config={"effort": "low"})
    effort = {"role": "system", "output_config": {"effort": "low"}}
    for each in (effort, effort | {"content": []}):
        assert prompt_of(bot, http, messages=[*ASKED, each]) == expected != prompt_of(bot, http)


def test_messages_add_and_remove_tools(bot, http):
    def offered(*changes):
        tools = [WEATHER, {"name": "later", "defer_loading": True}]
        prompt = prompt_of(bot, http, tools=tools, messages=[*ASKED, {"role": "system", "content": list(changes)}])
        return [name for name in ("weather", "later", "inline") if f'"name": "{name}"' in prompt]

    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "inline"}}}
    assert offered() == ["weather"]
    assert offered(change("addition", "later"), change("removal", "weather"), inline) == ["later", "inline"]
    assert offered(inline, change("removal", "inline")) == ["weather"]


def test_a_compaction_stands_for_what_came_before(bot, http):
    def after(summary):
        compacted = {"role": "assistant", "content": [{"type": "compaction", "content": summary}]}
        prompt = prompt_of(bot, http, system="Zrule", messages=[*ASKED, compacted, {"role": "user", "content": "Zon"}])
        return [each in prompt for each in ("Zrule", QUESTION, "Zsummary", "Zon")]

    assert (after("Zsummary"), after(None)) == ([True, False, True, True], [True, True, False, True])


@pytest.mark.parametrize(
    ("tool", "arguments", "item", "result"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls"]},
            {"action": {"commands": ["ls"]}},
            {"output": [{"stdout": "Zdone", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls"]},
            {"action": {"type": "exec", "env": {}, "command": ["ls"]}},
            {"output": "Zdone"},
        ),
        (
            {"type": "apply_patch"},
            {"type": "delete_file", "path": "a", "diff": ""},
            {"operation": {"type": "delete_file", "path": "a"}},
            {"status": "failed", "output": "Zdone"},
        ),
        (
            {"type": "tool_search", "execution": "client", "parameters": CITY},
            {"city": "Oslo"},
            {"arguments": {"city": "Oslo"}, "execution": "client"},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "Zdone"}] * 2},
        ),
    ],
    ids=["shell", "local_shell", "apply_patch", "tool_search"],
)
def test_responses_gives_each_call_its_own_item(bot, client, streamed, tool, arguments, item, result):
    name = tool["type"]
    bot.say(bot.calls((name, arguments)))
    settings = BODIES["/v1/responses"] | {"tools": [tool]}
    if streamed:
        with client.responses.stream(**settings) as stream:
            first = stream.get_final_response()
    else:
        first = client.responses.create(**settings)
    (call,) = (each.to_dict() for each in first.output)
    pydantic.TypeAdapter(ResponseOutputItem).validate_python(call)
    assert call.items() >= (item | {"type": f"{name}_call"}).items()
    output = {"type": f"{name}_call_output", "call_id": call["call_id"]} | result
    respond(client, False, tools=[tool], input=[*ASKED, call, output])
    before, _, after = bot.prompts[-1].partition(bot.calls((name, arguments)))
    assert QUESTION in before and "Zdone" in after
    assert ('"name": "Zdone"' in before) == (name == "tool_search")


def test_a_shell_in_the_vendors_container_is_left_out(bot, client):
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    assert respond(client, False, tools=[hosted]).tools == []
    with pytest.raises(openai.BadRequestError, match="shell"):
        respond(client, False, tools=[hosted], tool_choice={"type": "shell"})
