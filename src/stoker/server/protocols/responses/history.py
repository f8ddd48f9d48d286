"""Items into messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from stoker.chat.conversation import Image, Message
from stoker.chat.formats.writing import to_json
from stoker.chat.images.markers import image_of_part, unreadable
from stoker.engine.request import ToolCall
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields
from stoker.server.protocols.blocks.fields import placed, read, unseal, unsupported
from stoker.server.protocols.openai.history import result_content
from stoker.server.protocols.responses.client_tools import CLIENT_TOOLS, call_arguments
from stoker.server.protocols.responses.tools import TOOLS, custom_arguments, flat_name

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json] = ""


class _Reasoning(msgspec.Struct):
    content: list[Json] = msgspec.field(default_factory=list)
    summary: list[Json] = msgspec.field(default_factory=list)
    encrypted_content: str = ""


class _Call(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""


class _Output(msgspec.Struct):
    call_id: str | None = None
    name: str | None = None
    output: object = ""


class _Text(msgspec.Struct):
    text: str


class _ClientItem(msgspec.Struct):
    """A call of one of `CLIENT_TOOLS`, or its output."""

    call_id: str | None = None
    id: str = ""
    action: Json = {}
    operation: Json = {}
    arguments: Json = {}
    output: object = ""
    tools: list[Json] = []
    status: str = ""


_CALLS = {f"{name}_call": name for name in CLIENT_TOOLS}
_OUTPUTS = ("shell_call_output", "local_shell_call_output", "apply_patch_call_output", "tool_search_output")
_PARTS = Fields(
    honoured="type text refusal image_url file_id detail",
    harmless="annotations logprobs parsed prompt_cache_breakpoint",
    whole="input_(file|audio|video_reference)",
)
ITEMS = Fields(
    _Message,
    _Reasoning,
    _Call,
    _Output,
    _ClientItem,
    honoured="type current_time",
    harmless="phase async caller created_by execution environment max_output_length parsed_arguments",
    whole=r"(?!(function|custom_tool|shell|local_shell|apply_patch|tool_search)_)\w+_(call|output)"
    "|mcp_.*|program|reasoning_deadline|configuration_update|compaction.*",
    refused={"tool_calls": ()},
    instead={"tool_calls": "function_call items"},
    content=_PARTS,
    summary=_PARTS,
    tools=TOOLS,
)


def read_history(items: Iterable[tuple[Json, str]]) -> list[Message]:
    """The items of one reply become one message again, so that it is rendered as the model wrote it."""
    messages: list[Message] = []
    for item, where in items:
        message = _message(item, where)
        if messages and _continues(messages[-1], message):
            first = messages.pop()
            message = replace(
                first,
                content=_join((first.content, message.content)),
                reasoning=_join((first.reasoning, message.reasoning)) or None,
                tool_calls=first.tool_calls + message.tool_calls,
                images=first.images + message.images,
            )
        messages.append(message)
    return [each for each in messages if each != Message("assistant", "")]


def _continues(last: Message, message: Message) -> bool:
    return last.role == message.role == "assistant" and bool(last.tool_calls or message.tool_calls or not last.content)


def _message(item: Json, where: str) -> Message:
    images: list[Image] = []
    match kind := item.get("type") or "message":
        case "message":
            said = read(item, _Message, where)
            text = _text(said.content, f"{where}.content", images)
            return Message("system" if said.role == "developer" else said.role, text, images=tuple(images))
        case "reasoning":
            thought = read(item, _Reasoning, where)
            text = _text(thought.content, f"{where}.content") or unseal(thought.encrypted_content)
            return Message("assistant", "", reasoning=text or _text(thought.summary, f"{where}.summary") or None)
        case "function_call" | "custom_tool_call":
            call = read(item, _Call, where)
            arguments = call.arguments if kind == "function_call" else custom_arguments(call.input)
            arguments = arguments if isinstance(arguments, str) else to_json(arguments)
            name = flat_name(call.name, call.namespace)
            return Message("assistant", "", tool_calls=(ToolCall(name, arguments, call.call_id),))
        case "function_call_output" | "custom_tool_call_output":
            result = read(item, _Output, where)
            text = _text(result_content(result.output), f"{where}.output", images, in_result=True)
            return Message("tool", text, result.name, tool_call_id=result.call_id, images=tuple(images))
        case str() if kind in _CALLS:
            own, name = read(item, _ClientItem, where), _CALLS[kind]
            arguments = to_json(call_arguments(name, getattr(own, CLIENT_TOOLS[name].field)))
            return Message("assistant", "", tool_calls=(ToolCall(name, arguments, own.call_id or own.id),))
        case str() if kind in _OUTPUTS:
            own = read(item, _ClientItem, where)
            return Message("tool", _client_output(own), tool_call_id=own.call_id or own.id)
        case "current_time_reminder":
            return Message("system", f"The time is {item.get('current_time')}.")
        case "mcp_list_tools" | "reasoning_deadline":  # the vendor's notes to itself
            return Message("assistant", "")
        # A hosted tool's, from a session that began elsewhere
        case str() if kind.endswith("_call") or kind in ("program", "mcp_approval_request"):
            return Message("assistant", to_json(item))
        case str() if kind.endswith("_output") or kind == "mcp_approval_response":
            return Message("user", to_json(item))
    raise unsupported(f"{where}.type", kind, "send messages, reasoning, calls and their outputs")


def _client_output(item: _ClientItem) -> str:
    if item.tools:
        return f"These tools are now available: {', '.join(str(tool.get('name')) for tool in item.tools)}"
    text = item.output if isinstance(item.output, str) else to_json(item.output)
    return f"Error: {text}" if item.status == "failed" else text or item.status


def _text(
    content: str | Sequence[Json], where: str, images: list[Image] | None = None, *, in_result: bool = False
) -> str:
    """Adds its images to `images`, if it may have any."""
    if isinstance(content, str):
        return content
    return _join(_part(part, place, images, in_result) for part, place in placed(content, where))


def _part(part: Json, where: str, images: list[Image] | None, in_result: bool) -> str:
    kind = part.get("type", "text")
    if kind in _TEXT_PARTS:
        return read(part, _Text, where).text
    if kind == "refusal":
        return str(part.get("refusal") or "")
    if kind == "input_image" and images is not None:
        images.append(image_of_part(part, where))
        return images[-1].marker
    if in_result:
        return unreadable(kind)
    raise unsupported(f"{where}.type", kind, "only text and images are read")


def _join(texts: Iterable[str | None]) -> str:
    return "\n".join(filter(None, texts))
