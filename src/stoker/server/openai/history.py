"""Messages as clients resend them, in the form that Chat Completions documents.

A client that has talked to several vendors keeps each one's shapes in its history.
"""

import re
from typing import Any

from stoker.chat.formats.writing import to_json
from stoker.server.bodies import Json
from stoker.server.known import Fields

_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_THOUGHT_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "thinking",
    "reasoning_details",
    "thinking_blocks",
)
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
# Those of OpenAI, Anthropic and MCP. A tool's own rows may have a `type` too.
_PART_TYPES = re.compile(
    r"(input|output)_\w+|(image|audio|video)(_url)?|text|refusal|file|document|search_result|tool_reference"
    r"|browser_state|resource(_link)?"
)

_FUNCTION = Fields(honoured="name arguments", harmless="parsed_arguments index")
CALLS = Fields(
    honoured="id type", harmless="index extra_content", function=_FUNCTION, custom=Fields(honoured="name input")
)
MESSAGES = Fields(
    honoured=f"role name refusal tool_call_id images prefix partial {' '.join(_THOUGHT_FIELDS)}",
    harmless="id annotations parsed cache_control provider_specific_fields",
    refused={"audio": ()},
    tool_calls=CALLS,
    function_call=_FUNCTION,
    content=Fields(
        honoured="type text refusal image url",
        harmless="id index annotations logprobs cache_control prompt_cache_breakpoint",
        whole="|".join(("input_audio", "file", *_THOUGHT_PARTS, *_CALL_PARTS)),
        image_url=Fields(honoured="url detail"),
    ),
)


def in_standard_form(message: Any) -> Any:
    """What is in no known shape stays as it is, for the reader to refuse."""
    if not isinstance(message, dict):
        return message
    content = message.get("content")
    if isinstance(content, list):
        content = [
            each | {"type": "text"} if _kind(each) in ("input_text", "output_text") else each for each in content
        ]
    message = message | {"content": content}
    match message.get("role"):
        case "assistant":
            return _assistant(message)
        case "tool" | "function":
            result = {"content": content if content is None else result_content(content), "role": "tool"}
            return message | result | {"tool_call_id": _id(message.get("tool_call_id"))}
    return message


def result_content(value: object) -> str | list[Any]:
    """A tool's own value, which its client did not turn into text or parts, is shown as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in value]
        if all(map(_is_part, parts)):
            return parts
    return to_json(value)


def _is_part(value: object) -> bool:
    match value:
        case {"type": str(kind)}:
            return bool(_PART_TYPES.fullmatch(kind))
        case {"text": str(), **rest}:
            return not rest
    return False


def _assistant(message: Json) -> Json:
    content, calls = message["content"], message.get("tool_calls")
    parts = content if isinstance(content, list) else []
    thoughts = (*map(message.get, _THOUGHT_FIELDS), [each for each in parts if _kind(each) in _THOUGHT_PARTS])
    if not calls:  # where there are both, they are the same calls
        legacy = message.get("function_call")
        calls = [{"function": legacy}] if legacy else [_as_call(each) for each in parts if _kind(each) in _CALL_PARTS]
    return message | {
        "content": [each for each in parts if _kind(each) not in _THOUGHT_PARTS + _CALL_PARTS] if parts else content,
        "reasoning_content": next(filter(None, map(_thought, thoughts)), None),
        "tool_calls": list(map(_call, calls)) if isinstance(calls, list) else calls,
        **dict.fromkeys(("reasoning", "function_call")),
    }


def _thought(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought, value)))
    if isinstance(value, dict):
        holders = ("text", "thinking", "reasoning", "reasoning_content", "content", "summary")
        return next(filter(None, (_thought(value.get(name)) for name in holders)), "")
    return value if isinstance(value, str) else ""


def _as_call(part: Json) -> Json:
    arguments = part.get("input") or part.get("args") or part.get("arguments")
    return {"id": part.get("call_id") or part.get("id"), "function": {"name": part.get("name"), "arguments": arguments}}


def _call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return {"id": _id(call.get("id")), "function": {"name": name, "arguments": {"input": text}}}
        case dict():
            return call | {"id": _id(call.get("id"))}
    return call


def _id(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None
