"""A Messages request, and the conversation that it holds."""

from typing import Literal

import msgspec

from stoker.chat.conversation import Conversation, Effort
from stoker.errors import RequestError
from stoker.server.http.bodies import Json, convert
from stoker.server.http.known import Fields
from stoker.server.protocols.anthropic.errors import NO_THREADS
from stoker.server.protocols.anthropic.history import BLOCKS, TURNS, Content, Turn, read_history
from stoker.server.protocols.anthropic.tools import TOOLS, read_tools
from stoker.server.protocols.blocks.fields import CHAT_ONLY, NO_EDITS, ReplyRequest
from stoker.server.protocols.openai.fields import Constraint, generation_fields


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
        messages, choice = read_history(self.system, self.messages), self.tool_choice
        configs = (*(turn.output_config for turn in reversed(self.messages)), self.output_config)
        effort = next((each.effort for each in configs if each and each.effort), None)
        if choice.type == "tool" and not choice.name:
            raise RequestError("tool_choice.name is required", "tool_choice.name")
        prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if prefilled and not messages[-1].content:
            messages, prefilled = messages[:-1], False
        return Conversation(
            messages,
            "continue" if prefilled else "new_turn",
            self.chat_template_kwargs,
            tools=read_tools(self.tools, self.messages, choice.name),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=(choice.name,) if choice.type == "tool" and choice.name else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            # A client that has not asked for thinking takes the first block to be the answer.
            thinking=self.thinking.type != "disabled" if self.thinking else effort is not None,
            effort=effort,
        )


_FORMAT = Fields(_Format)
FIELDS = generation_fields(
    MessagesRequest,
    honoured="thread",
    # The server never declines a request or bills for one.
    harmless="fallbacks fallback_credit_token diagnostics billing_policy inference_geo speed"
    " server_timeout_minutes cache_control betas user_profile_id workspace_id",
    refused=(*CHAT_ONLY, "top_logprobs", "mcp_servers", "container", "compaction"),
    noted=NO_EDITS,
    inner={
        "messages": TURNS,
        "system": BLOCKS,
        "tools": TOOLS,
        "tool_choice": Fields(_ToolChoice),
        "thinking": Fields(_Thinking, harmless="block_binding"),
        "output_config": Fields(_OutputConfig, refused={"task_budget": ()}, format=_FORMAT),
        "output_format": _FORMAT,
        "resumption": Fields(harmless="type", refused={"token": ()}),
    },
)


def read_request(body: Json) -> MessagesRequest:
    if body.get("thread") is not None:
        raise RequestError("thread is not supported; send the whole conversation without it", "thread", NO_THREADS)
    request = convert(body, MessagesRequest)
    request.check()
    FIELDS.check(body)
    return request
