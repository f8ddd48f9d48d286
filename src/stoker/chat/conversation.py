"""The one form of a conversation, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.errors import RequestError

Role = Literal["system", "user", "assistant"]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED_FIELDS = ("tool_calls", "function_call", "audio", "images")


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class Conversation:
    """Messages, and how the prompt ends: with a new assistant turn, inside the last message, or after it."""

    messages: tuple[Message, ...]
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"
    template_variables: Mapping[str, object] = field(default_factory=dict)


def read_conversation(
    messages: object,
    *,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> Conversation:
    """Read messages in the form that OpenAI's API and transformers share."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    if continue_final_message and add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true", "continue_final_message"
        )
    return Conversation(
        tuple(_message(message, f"messages[{index}]") for index, message in enumerate(messages)),
        "continue" if continue_final_message else "closed" if add_generation_prompt is False else "new_turn",
        chat_template_kwargs or {},
    )


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise _invalid(where, "must be an object with a role and content")
    for name in _UNSUPPORTED_FIELDS:
        if message.get(name):
            raise _invalid(f"{where}.{name}", "is not supported")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise _invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = _optional_text(message, "refusal", where) or ""
    return Message(
        _ROLES[role],
        _content(content, f"{where}.content"),
        _optional_text(message, "name", where),
        _optional_text(message, "reasoning_content", where) or _optional_text(message, "reasoning", where),
    )


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise _invalid(where, "must be a string or a list of text parts")
    return "\n".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _invalid(where, "must be an object with a type and text")
    kind = part.get("type", "text")
    if kind not in ("text", "refusal"):
        raise _invalid(f"{where}.type", f"{kind!r:.40} is not supported: only text parts are")
    text = part.get(kind)
    if not isinstance(text, str):
        raise _invalid(f"{where}.{kind}", "must be a string")
    return text


def _optional_text(message: Mapping[str, object], name: str, where: str) -> str | None:
    value = message.get(name)
    if value is None or isinstance(value, str):
        return value
    raise _invalid(f"{where}.{name}", "must be a string")


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}", param)
