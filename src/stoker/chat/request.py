"""A request for text, and the reading of its replies."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace

from stoker.chat.conversation import Conversation
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.reply_check import ReplyCheck
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Delta, Event, Request
from stoker.errors import InvalidReplyError

Submitting = Callable[[AnyEngine, Request, Callable[[Event], None]], AbstractContextManager[None]]
"""Submits a request once its images are encoded, unless the block has ended by then."""


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    """A `Request` that remembers what it was made from, and how its replies are read. The engine uses none of that."""

    source: Conversation | str = ""  # what a reward model is shown before a reply
    reply_format: ReplyFormat | None = None  # None for a reply that can only be text
    check: ReplyCheck | None = None  # by default, that of the parameters' `json_schema`
    submitting: Submitting | None = None

    def __reduce__(self) -> tuple[type[Request], tuple[object, ...]]:
        """An engine in a child process is sent only what it uses."""
        return Request, tuple(getattr(self, each.name) for each in fields(Request))


class ReplyReader:
    """Sorts one choice's text into reasoning, answer and calls, and holds it to its schemas."""

    def __init__(self, reply_format: ReplyFormat | None, check: ReplyCheck | None) -> None:
        self._parser = ReplyParser(reply_format) if reply_format else None
        self._check = check
        self._answer: list[str] = []

    def read(self, delta: Delta) -> Delta:
        """Raises InvalidReplyError before a bad call, or the end of a bad answer, can be given out."""
        if parser := self._parser:
            reasoning, text, calls = parser.push(delta.text, delta.finish_reason)
            finish = "tool_calls" if parser.call_count and delta.finish_reason == "stop" else delta.finish_reason
            if reasoning or calls or finish or text != delta.text:
                delta = replace(delta, text=text, reasoning=reasoning, tool_calls=calls, finish_reason=finish)
        return self._checked(self._check, delta) if self._check else delta

    def _checked(self, check: ReplyCheck, delta: Delta) -> Delta:
        self._answer.append(delta.text)
        problem = check.of_calls(delta.tool_calls)
        if delta.finish_reason == "stop":
            problem = check.of_answer("".join(self._answer))
            if problem and delta.stop_reason is not None:
                return replace(delta, finish_reason="length")  # one of the request's own stops cut it short
        if problem:
            raise InvalidReplyError(problem)
        return delta
