"""The one form of a conversation, whichever protocol it came by."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from stoker.engine.request import ToolCall
from stoker.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[Effort, ...] = get_args(Effort)

MAX_MESSAGES, MAX_TOOLS = 100_000, 4096

_MARKER_START = uuid.uuid4().hex
MARKER = re.compile(f"{_MARKER_START}[0-9a-f]{{32}}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. The arguments of a `strict` one always match `parameters`."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


@dataclass(frozen=True)
class Image:
    """`source` is as the client gave it, and not yet read. `where` and `kind`, its part's type, are for errors."""

    source: object = field(repr=False)
    where: str
    kind: str | None = None
    low_detail: bool = False
    marker: str = field(default_factory=lambda: _MARKER_START + uuid.uuid4().hex)


@dataclass(frozen=True)
class Message:
    """A tool's result is a message of its own, whose `tool_call_id` names the call.

    Each of `images` stands where its marker does in `content`.
    """

    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Conversation:
    """Messages, and how the prompt ends: with a new assistant turn, inside the last message, or after it.

    `allowed_tools` narrows what may be called and leaves the prompt as it is. One name there, with `tool_choice`
    "required", forces that tool. `thinking` and `effort` are the template's own defaults while they are None.
    """

    messages: tuple[Message, ...]
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"
    template_variables: Mapping[str, object] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: tuple[str, ...] | None = None
    parallel_calls: bool = True
    thinking: bool | None = None
    effort: Effort | None = None

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        for field_name, most in (("messages", MAX_MESSAGES), ("tools", MAX_TOOLS)):
            if (count := len(getattr(self, field_name))) > most:
                raise RequestError(f"there are {count} {field_name}, over the limit of {most}", field_name)
        names: set[str] = set()
        for tool in self.tools:
            if not tool.name or tool.name in names:
                raise RequestError(f"tools must have names, each its own, but one is {tool.name!r:.80}", "tools")
            names.add(tool.name)
        for name in self.allowed_tools or ():
            if name not in names:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice == "none":
            return ()
        return tuple(tool for tool in self.tools if self.allowed_tools is None or tool.name in self.allowed_tools)
