"""Keeps a special token's text, when a client sends it, from becoming that token."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.chat.conversation import Conversation, Message, Tool
from stoker.chat.formats.writing import to_json
from stoker.chat.normalise import arguments_of
from stoker.checkpoint.tokenizer import TOKEN_BREAK
from stoker.engine.request import ToolCall
from stoker.errors import RequestError


class Quoter:
    """Breaks up each of `tokens`. An assistant's text keeps the tokens within its `own` markers."""

    def __init__(self, tokens: Collection[str], own: Collection[str]) -> None:
        self._any = _first_characters(tokens)
        self._not_own = _first_characters(token for token in tokens if not any(token in marker for marker in own))

    def conversation(self, conversation: Conversation) -> Conversation:
        variables = conversation.template_variables
        try:
            return replace(
                conversation,
                messages=tuple(map(self._message, conversation.messages)),
                tools=tuple(Tool(*self.data([t.name, t.description, t.parameters])) for t in conversation.tools),
                template_variables={k: self.data(v) if k == "documents" else v for k, v in variables.items()},
                tool_choice="auto",
                allowed_tools=None,
            )
        except RecursionError:
            raise RequestError("the tools or messages are nested too deeply", "messages") from None

    def text(self, text: str) -> str:
        return self._any.sub(_break, text)

    def restore(self, prompt: str) -> str:
        """A template that writes JSON in ASCII spells the breaks out."""
        return prompt.replace(json.dumps(TOKEN_BREAK).strip('"'), TOKEN_BREAK)

    def _message(self, message: Message) -> Message:
        calls = (
            ToolCall(self.data(call.name), to_json(self.data(arguments_of(call))), self.data(call.id))
            for call in message.tool_calls
        )
        return Message(
            message.role,
            (self._not_own if message.role == "assistant" else self._any).sub(_break, message.content),
            self.data(message.name),
            self.data(message.reasoning),
            tuple(calls),
            self.data(message.tool_call_id),
        )

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.data(key): self.data(each) for key, each in value.items()}
        return [self.data(each) for each in value] if isinstance(value, list | tuple) else value


def _break(first: re.Match[str]) -> str:
    return first[0] + TOKEN_BREAK


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches only a token's first character, so that tokens which overlap are all found."""
    rests = defaultdict(list)
    for token in tokens:
        if len(token) > 1:
            rests[token[0]].append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(each)})" for first, each in rests.items()) or "(?!)")
