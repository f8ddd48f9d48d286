"""Reshapes a conversation into one that a template renders with nothing lost or doubled.

Each step looks only at a message and its neighbours, so a conversation that grows keeps the start of its prompt.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from stoker.chat.abilities import Abilities, ToolAbilities
from stoker.chat.conversation import Message, Tool
from stoker.chat.formats.writing import to_json, write_calls
from stoker.engine.request import ToolCall

# Claude Code starts its system prompt with this line, which differs in every request and would defeat the cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_FILLER = " "  # for a turn that only keeps the roles alternating; templates refuse an empty one


def normalise(
    messages: Sequence[Message], tools: Sequence[Tool], can: Abilities, with_tools: ToolAbilities
) -> list[Message]:
    opening, rest = _split_system(messages)
    if tools and not with_tools.lists_tools:
        opening.append(Message("system", _describe(tools, with_tools)))
    if len(opening) > 1 and not can.later_system:
        opening = [Message("system", _join(*(each.content for each in opening)))]
    rest = list(_pair_results(_join_calls(rest), with_tools))
    if not with_tools.writes_calls:
        rest = [_with_calls_as_text(each, with_tools) for each in rest]
    if not can.later_system:
        rest = _without_system(rest)
    if not with_tools.has_tool_role:
        rest = _without_results(rest)
    if can.reasoning and can.reasoning.kept_in_content:
        rest = [_with_reasoning_as_text(each, can.reasoning.start, can.reasoning.end) for each in rest]
    # Some templates write the system prompt into the last message, and only if that is a user's.
    asks = bool(rest) and (rest[-1].role == "user" or can.later_system or can.repeated_roles)
    if opening and not (can.system and (asks or can.system_without_question) and (rest or not tools)):
        rest, opening = _prepend(_join(*(each.content for each in opening)), rest), []
    if tools and with_tools.needs_question and rest and rest[0].role != "user":
        rest.insert(0, Message("user", _FILLER))
    return opening + (rest if can.repeated_roles else _alternate(rest))


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Broken arguments must not fail every later turn, so they are shown as they came, under a key."""
    try:
        text = to_json(json.loads(call.arguments or "{}"))
        value = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # half an emoji
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"invalid_arguments": call.arguments}


def tool_data(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def with_text_defaults(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return [with_text_defaults(each) for each in schema] if isinstance(schema, list) else schema
    return {
        key: to_json(value) if key == "default" and not isinstance(value, str | dict) else with_text_defaults(value)
        for key, value in schema.items()
    }


def _split_system(messages: Iterable[Message]) -> tuple[list[Message], list[Message]]:
    opening: list[Message] = []
    rest: list[Message] = []
    for message in messages:
        if message.role == "system" and _BILLING_HEADER.search(message.content):
            message = replace(message, content=_BILLING_HEADER.sub("", message.content))
            if not message.content:
                continue
        (opening if message.role == "system" and not rest else rest).append(message)
    return opening, rest


def _describe(tools: Sequence[Tool], can: ToolAbilities) -> str:
    listing = "\n".join(to_json(tool_data(tool)) for tool in tools)
    example = write_calls(can.form, [("tool_name", {"argument_name": "value"})])
    return (
        f"# Tools\n\nThese tools are available:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call a tool, write the call in exactly this form, and wait for its result:\n{example}"
    )


def _join_calls(messages: Iterable[Message]) -> list[Message]:
    """Some clients send an assistant's text and each of its calls as separate messages."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == "assistant" and message.tool_calls:
            message = _merge(joined.pop(), message)
        joined.append(message)
    return joined


def _pair_results(messages: Sequence[Message], can: ToolAbilities) -> Iterator[Message]:
    """Most templates print no ids, so results must follow their calls, and in the same order."""
    numbers, at = count(), 0
    while at < len(messages):
        message, end = messages[at], at + 1
        while message.tool_calls and end < len(messages) and messages[end].role in ("tool", "system"):
            end += 1
        following, at = messages[at + 1 : end], end
        if not message.tool_calls:
            yield _as_user_text(message) if message.role == "tool" else message
            continue
        results = [each for each in following if each.role == "tool"]
        pairs: list[tuple[ToolCall, list[Message]]] = []
        for call, result in zip(message.tool_calls, _match(message.tool_calls, results), strict=True):
            call = replace(call, id=_id_for(call, next(numbers), can))
            pairs.append((call, [replace(result, name=call.name, tool_call_id=call.id)] if result else []))
        for group in [pairs] if can.parallel_calls else [[pair] for pair in pairs]:
            yield replace(message, tool_calls=tuple(call for call, _ in group))
            yield from (result for _, found in group for result in found)
            message = Message("assistant", "")
        yield from map(_as_user_text, results)
        yield from (each for each in following if each.role == "system")


def _match(calls: Sequence[ToolCall], results: list[Message]) -> list[Message | None]:
    """Takes each call's result out of `results`: by id, then by name, and then by position."""
    matched: list[Message | None] = [None] * len(calls)
    for theirs, ours in (("tool_call_id", "id"), ("name", "name"), ("", "")):
        for index, call in enumerate(calls):
            fits = (each for each in results if getattr(each, theirs, None) == getattr(call, ours, None))
            if not matched[index] and (result := next(fits, None)):
                matched[index] = result
                results.remove(result)
    return matched


def _id_for(call: ToolCall, number: int, can: ToolAbilities) -> str:
    if can.form.call_id:
        return can.form.call_id.format(name=call.name, number=number)
    given = call.id or f"call_{number}"
    if can.any_id or _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _with_calls_as_text(message: Message, can: ToolAbilities) -> Message:
    if not message.tool_calls:
        return message
    calls = write_calls(can.form, [(call.name, arguments_of(call)) for call in message.tool_calls])
    return replace(message, content=_join(message.content, calls, gap="\n"), tool_calls=())


def _with_reasoning_as_text(message: Message, start: str, end: str) -> Message:
    if not message.reasoning:
        return message
    return replace(message, content=start + message.reasoning + end + message.content, reasoning=None)


def _without_system(messages: Iterable[Message]) -> list[Message]:
    """After a result, a new user turn would make templates forget the reasoning behind the calls."""
    kept: list[Message] = []
    for message in messages:
        if message.role == "system":
            message = _merge(kept.pop(), message) if kept[-1].role != "assistant" else replace(message, role="user")
        kept.append(message)
    return kept


def _without_results(messages: Sequence[Message]) -> list[Message]:
    kept: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            message = _as_user_text(message)
            if messages[index - 1].role == "tool":
                message = _merge(kept.pop(), message, gap="\n")
        kept.append(message)
    return kept


def _as_user_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def _prepend(text: str, messages: list[Message]) -> list[Message]:
    if messages and messages[0].role == "user":
        return [replace(messages[0], content=_join(text, messages[0].content)), *messages[1:]]
    return [Message("user", text), *messages]


def _alternate(messages: Iterable[Message]) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        last = kept[-1] if kept else None
        if last is None and message.role == "assistant":
            kept.append(Message("user", _FILLER))
        elif last and message.role == "user" and (last.role == "tool" or last.tool_calls):
            kept.append(Message("assistant", _FILLER))
        elif last and last.role == message.role != "tool":
            message = _merge(kept.pop(), message)
        empty = message.role == "assistant" and not message.content and not message.tool_calls
        kept.append(replace(message, content=_FILLER) if empty else message)
    return kept


def _merge(first: Message, second: Message, gap: str = "\n\n") -> Message:
    return replace(
        first,
        content=_join(first.content, second.content, gap=gap),
        reasoning=_join(first.reasoning, second.reasoning) or None,
        tool_calls=first.tool_calls + second.tool_calls,
    )


def _join(*texts: str | None, gap: str = "\n\n") -> str:
    return gap.join(filter(None, texts))
