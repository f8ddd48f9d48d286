"""A file of chats for models to answer: JSON lines, each in Chaiverse's form or with OpenAI's `messages`."""

from pathlib import Path

import msgspec

from stoker.chat.reading import read_conversation
from stoker.errors import RequestError
from stoker.fleet.chat_form import BOT_NAME, USER_NAME, ChatForm, Line
from stoker.system.textfile import Json, json_lines

_SENDERS = {"user": USER_NAME, "assistant": BOT_NAME}


def read_chats(path: Path) -> list[tuple[int, ChatForm]]:
    """Each with its line's number."""
    return json_lines(path, lambda number, line: (number, _chat(line)))


def _chat(line: Json) -> ChatForm:
    if ("messages" in line) == ("chat_history" in line):
        raise RequestError("give either messages or chat_history")
    if "messages" in line:
        return _from_messages(line)
    try:
        return msgspec.convert(line, ChatForm)
    except msgspec.ValidationError as error:
        raise RequestError(str(error).replace("`", "")) from None


def _from_messages(line: Json) -> ChatForm:
    """A last reply, as in a file for tuning, is left out: that is the one for the models to write."""
    messages = read_conversation(line["messages"]).messages
    if line.get("tools") or any(each.tool_calls or each.role == "tool" for each in messages):
        raise RequestError("a battle cannot have tools")
    lines = [Line(_SENDERS[each.role], each.content) for each in messages if each.role in _SENDERS]
    while lines and lines[-1].sender == BOT_NAME:
        lines.pop()
    if not lines:
        raise RequestError("messages has none from the user")
    memory = "\n\n".join(each.content for each in messages if each.role not in _SENDERS)
    return ChatForm(memory=memory, chat_history=tuple(lines))
