"""Items into messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from stoker.chat.conversation import Image, Message, ToolCall
from stoker.chat.formats.writing import to_json
from stoker.chat.images import image_of_part, unreadable
from stoker.server.blocks.fields import placed, read, unseal, unsupported
from stoker.server.bodies import Json
from stoker.server.responses.tools import custom_arguments, flat_name

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Reasoning(msgspec.Struct):
    content: list[Json] = msgspec.field(default_factory=list)
    summary: list[Json] = msgspec.field(default_factory=list)
    encrypted_content: str = ""


class _Call(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""


class _Output(msgspec.Struct):
    call_id: str | None = None
    name: str | None = None
    output: str | list[Json] = ""


class _Text(msgspec.Struct):
    text: str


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
            name = flat_name(call.name, call.namespace)
            return Message("assistant", "", tool_calls=(ToolCall(name, arguments, call.call_id),))
        case "function_call_output" | "custom_tool_call_output":
            result = read(item, _Output, where)
            text = _text(result.output, f"{where}.output", images, in_result=True)
            return Message("tool", text, result.name, tool_call_id=result.call_id, images=tuple(images))
        case str() if kind.endswith(("_call", "_output")):  # a hosted tool's, from a session that began elsewhere
            return Message("assistant" if kind.endswith("_call") else "user", to_json(item))
    raise unsupported(f"{where}.type", kind, "send messages, reasoning, calls and their outputs")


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
