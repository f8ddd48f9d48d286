"""A request for text, and the reading of its replies."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace

from stoker.chat.conversation import Conversation
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.reply_check import ReplyCheck
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Delta, Event, Request, ToolCall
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
    """Sorts one choice's text into reasoning, answer and calls, and holds it to its schemas.

    With `partial_calls`, a call that was shown in part must be finished, unless a limit ends the reply.
    """

    def __init__(self, reply_format: ReplyFormat | None, check: ReplyCheck | None, partial_calls: bool = False) -> None:
        self._parser = ReplyParser(reply_format) if reply_format else None
        self._check, self._partial_calls = check, partial_calls
        self._open: ToolCall | None = None
        self._answer: list[str] = []

    def read(self, delta: Delta) -> Delta:
        """Raises InvalidReplyError before a bad call, or the end of a bad answer, can be given out."""
        if parser := self._parser:
            reasoning, text, calls, partial = parser.push(delta.text, delta.finish_reason)
            finish = "tool_calls" if parser.call_count and delta.finish_reason == "stop" else delta.finish_reason
            if reasoning or calls or finish or text != delta.text:
                delta = replace(delta, text=text, reasoning=reasoning, tool_calls=calls, finish_reason=finish)
            if partial and self._partial_calls and (self._open or not finish):
                delta = replace(delta, partial_call=partial)
        if self._check:
            delta = self._checked(self._check, delta)
        return self._followed(delta) if self._open or delta.partial_call else delta

    def _followed(self, delta: Delta) -> Delta:
        """What was sent cannot be taken back, and a client may run whatever is left open at a normal end."""
        calls, partial = delta.tool_calls, delta.partial_call
        if shown := self._open:
            if calls and calls[0].id == shown.id:
                self._open = None
            elif (
                calls or delta.text or (partial or shown).id != shown.id or delta.finish_reason not in (None, "length")
            ):
                raise InvalidReplyError(f"the model's call of {shown.name!r:.80} is malformed or unfinished")
        self._open = partial or self._open
        return delta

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
