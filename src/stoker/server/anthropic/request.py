"""A Messages request, and the conversation that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from stoker.chat.conversation import Conversation, Effort, Tool
from stoker.chat.formats.writing import to_json
from stoker.chat.reading import read_tool
from stoker.errors import RequestError
from stoker.server.anthropic.history import Content, Turn, read_history
from stoker.server.blocks.fields import CHAT_ONLY, ReplyRequest, placed, skip_tool
from stoker.server.bodies import Json, convert
from stoker.server.openai.constraints import Constraint
from stoker.server.openai.unsupported import refuse_unsupported


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesRequest(ReplyRequest, kw_only=True):
    messages: list[Turn]
    system: Content = ""
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the beta's place for `output_config.format`

    def own_constraints(self) -> list[Constraint]:
        form = self.output_config.format or self.output_format
        return [Constraint("json_schema", "output_config.format", form.schema)] if form else []

    def conversation(self) -> Conversation:
        if not self.messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        messages, choice, effort = read_history(self.system, self.messages), self.tool_choice, self.output_config.effort
        if choice.type == "tool" and not choice.name:
            raise RequestError("tool_choice.name is required", "tool_choice.name")
        prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if prefilled and not messages[-1].content:
            messages, prefilled = messages[:-1], False
        return Conversation(
            messages,
            "continue" if prefilled else "new_turn",
            self.chat_template_kwargs,
            tools=tuple(_tools(self.tools)),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=(choice.name,) if choice.type == "tool" and choice.name else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            # A client that has not asked for thinking takes the first block to be the answer.
            thinking=self.thinking.type != "disabled" if self.thinking else effort is not None,
            effort=effort,
        )


def read_request(body: Json) -> MessagesRequest:
    request = convert(body, MessagesRequest)
    request.check()
    refuse_unsupported(body, *CHAT_ONLY, "top_logprobs", "mcp_servers", "container")
    return request


def _tools(tools: Sequence[Json]) -> Iterator[Tool]:
    for given, where in placed(tools, "tools"):
        if given.get("type") not in (None, "custom"):
            if "function" in given:
                raise RequestError(f"{where} is in OpenAI's form; give its name and input_schema", where)
            skip_tool(given["type"])
            continue
        tool = read_tool(given, where, "input_schema")
        if examples := given.get("input_examples"):
            tool = replace(tool, description=f"{tool.description}\n\nExamples of its input: {to_json(examples)}")
        yield tool
