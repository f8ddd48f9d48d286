"""Reads a conversation in the form that OpenAI's chat API and transformers share."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from stoker.chat.conversation import EFFORTS, Conversation, Effort, Image, Message, Role, Tool
from stoker.chat.images.markers import image_of_part, with_images, without_images
from stoker.chat.images.markers import unreadable as unreadable
from stoker.chat.schema import as_list
from stoker.engine.request import ToolCall
from stoker.errors import RequestError

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_UNSUPPORTED_FIELDS = ("function_call", "audio")
_IMAGE_PARTS = ("image_url", "image")


def read_conversation(
    messages: object,
    *,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: bool | None = None,
    reasoning_effort: object = None,
    thinking: bool | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    images: bool = False,
) -> Conversation:
    """With `images`, those in the messages are kept, for a `Model` to read or refuse."""
    if continue_final_message and add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true", "continue_final_message"
        )
    choice, allowed = _tool_choice(tool_choice)
    thinks, effort = read_effort(reasoning_effort)
    conversation = Conversation(
        tuple(_message(*each) for each in _objects(messages, "messages")),
        "continue" if continue_final_message else "closed" if add_generation_prompt is False else "new_turn",
        chat_template_kwargs or {},
        tools=read_tools(tools),
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_calls=parallel_tool_calls is not False,
        thinking=thinks if thinking is None else thinking,
        effort=effort,
    )
    return conversation if images else without_images(conversation)


def read_effort(effort: object, param: str = "reasoning_effort") -> tuple[bool | None, Effort | None]:
    """A conversation's `thinking` and `effort`."""
    if effort is None:
        return None, None
    if effort == "none":
        return False, None
    for known in EFFORTS:
        if effort == known:
            return True, known
    raise _invalid(param, f"must be one of none, {', '.join(EFFORTS)}, not {effort!r:.40}")


def read_tools(tools: object) -> tuple[Tool, ...]:
    return tuple(read_tool(*_function(*each)) for each in _objects(tools, "tools"))


def read_tool(function: Mapping[str, Any], where: str, schema_field: str = "parameters") -> Tool:
    """From an object with a name, and perhaps a description, a schema and `strict`."""
    description = _optional_text(function, "description", where) or ""
    tool = Tool(_text(function, "name", where), description, strict=function.get("strict") is True)
    schema = function.get(schema_field)
    if isinstance(schema, Mapping):
        schema = _without_blanks(schema)
    if schema not in (None, "", []) and not (isinstance(schema, Mapping) and "object" in _types(schema)):
        raise _invalid(f"{where}.{schema_field}", "must be a JSON Schema of type object")
    return replace(tool, parameters=schema) if schema else tool


def _without_blanks(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Clients in Go and PHP write an unset keyword as null, "" or [], on which templates fail."""
    blank = [key for key in ("type", "properties") if schema.get(key, True) in (None, "", [])]
    kept = {key: value for key, value in schema.items() if key not in blank and value is not None}
    return {"type": "object", "properties": {}} | kept if blank else kept


def _types(schema: Mapping[str, Any]) -> list[Any]:
    return as_list(schema.get("type", "object"))


def _tool_choice(choice: object) -> tuple[Literal["auto", "none", "required"], tuple[str, ...] | None]:
    match choice:
        case None | "auto":
            return "auto", None
        case "none":
            return "none", None
        case "required":
            return "required", None
        case {"function": {"name": str(name)}}:
            return "required", (name,)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": tools}}:
            functions = (_function(*each) for each in _objects(tools, "tool_choice.allowed_tools.tools"))
            return mode, tuple(_text(function, "name", where) for function, where in functions)
    raise _invalid("tool_choice", "must be none, auto, required, or an object that names a function or allowed tools")


def _message(message: Mapping[str, Any], where: str) -> Message:
    for name in _UNSUPPORTED_FIELDS:
        if message.get(name):
            raise _invalid(f"{where}.{name}", "is not supported")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise _invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = _optional_text(message, "refusal", where) or ""
    calls = tuple(_call(*each) for each in _objects(message.get("tool_calls"), f"{where}.tool_calls"))
    if calls and role != "assistant":
        raise _invalid(f"{where}.tool_calls", "belongs in an assistant's message")
    images: list[Image] = []
    read = Message(
        _ROLES[role],
        _content(content, f"{where}.content", images, placeholders=role == "tool"),
        _optional_text(message, "name", where),
        _optional_text(message, "reasoning_content", where) or _optional_text(message, "reasoning", where),
        calls,
        _optional_text(message, "tool_call_id", where),
        tuple(images),
    )
    return with_images(read, message.get("images"), f"{where}.images")


def _call(call: Mapping[str, Any], where: str) -> ToolCall:
    call_id = _optional_text(call, "id", where) or ""
    function, where = _function(call, where)
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return ToolCall(_text(function, "name", where), arguments, call_id)


def _function(holder: Mapping[str, Any], where: str) -> tuple[Mapping[str, Any], str]:
    kind, function = holder.get("type") or "function", holder.get("function")
    if kind != "function":
        raise _invalid(f"{where}.type", f"{kind!r:.40} is not supported: only functions are")
    if not isinstance(function, Mapping):
        raise _invalid(f"{where}.function", "must be an object with a name")
    return function, f"{where}.function"


def _content(content: object, where: str, images: list[Image], *, placeholders: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise _invalid(where, "must be a string or a list of text parts")
    return "\n".join(_part(part, f"{where}[{index}]", images, placeholders) for index, part in enumerate(content))


def _part(part: object, where: str, images: list[Image], placeholders: bool) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _invalid(where, "must be an object with a type and text")
    kind = part.get("type", "text")
    if kind in ("text", "refusal"):
        return _text(part, kind, where)
    if kind in _IMAGE_PARTS:
        images.append(image_of_part(part, where))
        return images[-1].marker
    if placeholders:
        return unreadable(kind)
    raise _invalid(f"{where}.type", f"{kind!r:.40} is not supported: only text and image parts are")


def _objects(items: object, where: str) -> Iterator[tuple[Mapping[str, Any], str]]:
    if items is None:
        return
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise _invalid(where, "must be a list of objects")
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise _invalid(f"{where}[{index}]", "must be an object")
        yield item, f"{where}[{index}]"


def _text(holder: Mapping[str, Any], name: str, where: str) -> str:
    value = holder.get(name)
    if isinstance(value, str):
        return value
    raise _invalid(f"{where}.{name}", "must be a string")


def _optional_text(holder: Mapping[str, Any], name: str, where: str) -> str | None:
    return None if holder.get(name) is None else _text(holder, name, where)


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}", param)
