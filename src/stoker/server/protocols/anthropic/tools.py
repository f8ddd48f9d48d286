"""The tools that a Messages request offers, after the changes that its messages make."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.chat.conversation import Tool
from stoker.chat.formats.writing import to_json
from stoker.chat.reading import read_tool
from stoker.errors import RequestError
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields
from stoker.server.protocols.anthropic.client_tools import CLIENT_TOOLS
from stoker.server.protocols.anthropic.history import Turn
from stoker.server.protocols.blocks.fields import is_called_directly, placed, skip_tool, unsupported

_CLIENT_TOOLSETS = "(browser|computer)_toolset.*"
TOOLS = Fields(
    honoured="type name description input_schema input_examples strict defer_loading allowed_callers"
    " max_characters display_width_px display_height_px enable_zoom max_wait_seconds",
    harmless="cache_control eager_input_streaming display_number",
    whole=f"(web_search|web_fetch|code_execution|advisor|tool_search_tool)_.*|mcp_toolset|{_CLIENT_TOOLSETS}",
)


def read_tools(given: Sequence[Json], turns: Sequence[Turn], forced: str | None) -> tuple[Tool, ...]:
    """A deferred tool waits for a message to name it, unless it is the vendor's search that would have found it."""
    searched = any(str(each.get("type")).startswith("tool_search_tool") for each in given)
    declared = [(tool, each) for each, where in placed(given, "tools") if (tool := _tool(each, where))]
    added: dict[str, Tool] = {}
    offered = {str(each.get("name")): False for each in given}
    offered |= {tool.name: searched or not each.get("defer_loading") or tool.name == forced for tool, each in declared}
    for block, where in _blocks(turns):
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                offered[name] = True
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(definition)}}:
                if tool := _tool(definition, f"{where}.tool.definition"):
                    added[tool.name], offered[tool.name] = tool, True
            case {
                "type": "tool_addition" | "tool_removal" as kind,
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                if name not in offered:
                    raise RequestError(
                        f"{where}.tool names {name!r:.80}, which is not among the tools", f"{where}.tool"
                    )
                offered[name] = kind == "tool_addition"
            case {"type": "tool_addition" | "tool_removal"}:
                raise unsupported(f"{where}.tool", block.get("tool"), "give a tool_reference or a tool_definition")
    tools = [*(tool for tool, _ in declared if tool.name not in added), *added.values()]
    return tuple(tool for tool in tools if offered[tool.name])


def _blocks(turns: Sequence[Turn]) -> Iterator[tuple[Json, str]]:
    """With those inside a result or a compaction."""
    for index, turn in enumerate(turns):
        for block, where in placed(turn.blocks, f"messages[{index}].content"):
            yield block, where
            for name in ("content", "tool_changes"):
                if isinstance(inner := block.get(name), list):
                    yield from (each for each in placed(inner, f"{where}.{name}") if isinstance(each[0], dict))


def _tool(given: Json, where: str) -> Tool | None:
    kind = str(given.get("type") or "custom")
    family, _, version = kind.rpartition("_")
    if kind == "custom":
        tool = read_tool(given, where, "input_schema")
    elif family in CLIENT_TOOLS:
        own = CLIENT_TOOLS[family](given, version)
        tool = replace(own, name=str(given.get("name") or own.name), strict=given.get("strict") is True)
    elif "function" in given:
        raise RequestError(f"{where} is in OpenAI's form; give its name and input_schema", where)
    elif re.fullmatch(_CLIENT_TOOLSETS, kind):
        raise unsupported(f"{where}.type", kind, "give each of its tools with an input_schema")
    else:
        skip_tool(kind)
        return None
    if examples := given.get("input_examples"):
        tool = replace(tool, description=f"{tool.description}\n\nExamples of its input: {to_json(examples)}")
    return tool if is_called_directly(given) else None
