"""Messages as clients resend them, in the form that Chat Completions documents.

A client that has talked to several vendors keeps each one's shapes in its history.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.chat.formats.writing import to_json
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields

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
    honoured="id type name args arguments call_id",
    harmless="index extra_content",
    function=_FUNCTION,
    custom=Fields(honoured="name input"),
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
        whole="|".join(("input_audio", "file", "tool_result", *_THOUGHT_PARTS, *_CALL_PARTS)),
        image_url=Fields(honoured="url detail"),
    ),
)


def in_standard_form(messages: Iterable[Any]) -> Iterator[Any]:
    """What is in no known shape stays as it is, for the reader to refuse."""
    for message in messages:
        match message:
            case {"role": "assistant" | "model"}:
                yield _assistant(message | {"role": "assistant", "content": _content(message)})
            case {"role": "tool" | "function" | "ipython"}:
                yield _result(message, message.get("tool_call_id"))
            case {"role": "system" | "developer"}:
                yield message | {"content": _content(message) or ""}
            case {"role": "user"}:
                yield from _user(message | {"content": _content(message)})
            case _:
                yield message


def _content(message: Json) -> object:
    content = message.get("content")
    if _is_part(content):
        content = [content]
    if not isinstance(content, list):
        return content
    texts = ("text", "input_text", "output_text")
    return [
        each | {"type": "text", "text": each.get("text") or ""} if _kind(each) in texts else each for each in content
    ]


def _user(message: Json) -> Iterator[Json]:
    parts = message["content"] if isinstance(message["content"], list) else []
    results = [each for each in parts if _kind(each) == "tool_result"]
    yield from (_result(each, each.get("tool_use_id")) for each in results)
    if not results:
        yield message
    elif others := [each for each in parts if _kind(each) != "tool_result"]:
        yield message | {"content": others}


def _result(holder: Json, call_id: object) -> Json:
    content = "" if holder.get("content") is None else _content({"content": result_content(holder["content"])})
    if holder.get("is_error"):
        content = ["Error:", *content] if isinstance(content, list) else f"Error: {content}"
    return holder | {"role": "tool", "content": content, "tool_call_id": _id(call_id)}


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
        calls = (
            [{"function": legacy}]
            if _is_named(legacy)
            else [_as_call(each) for each in parts if _kind(each) in _CALL_PARTS]
        )
    return message | {
        "content": [each for each in parts if _kind(each) not in _THOUGHT_PARTS + _CALL_PARTS] if parts else content,
        "reasoning_content": next(filter(None, map(_thought, thoughts)), None),
        "tool_calls": list(map(_call, calls)) if isinstance(calls, list) else calls,
        **dict.fromkeys(("reasoning", "function_call")),
    }


def _is_named(call: object) -> bool:
    """Clients in Go write a call that is not there with blanks."""
    return bool(call.get("name") if isinstance(call, dict) else call)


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
        case {"name": str()} if "function" not in call:  # LangChain's own form, and that of Responses
            return _call(_as_call(call))
        case dict():
            return call | {"id": _id(call.get("id"))}
    return call


def _id(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None
