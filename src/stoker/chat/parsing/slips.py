"""Reads calls that are not in their model's format, yet have one evident meaning.

No JSON repair library is used: those guess at broken values, and a client would run the guess.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import Slot, ToolFormat, literals
from stoker.chat.formats.table import TOOL_FORMATS
from stoker.chat.parsing.calls import CallReader, as_call
from stoker.chat.parsing.notations import ARGUMENT_KEYS, bracketed, from_loose_json
from stoker.chat.parsing.output import Output
from stoker.chat.parsing.preview import Preview
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.engine.request import ToolCall

_TAGS = ("tool_call", "tool_calls", "tools", "function_call", "function")
_OPENING_TAGS, _CLOSING_TAGS = (tuple(f"<{slash}{tag}>" for tag in _TAGS) for slash in ("", "/"))
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_HOLDERS = ("function", "function_call", "tool_call", "tool_calls")
_KEYS = frozenset(("type", "id", *_NAME_KEYS, *_HOLDERS, *ARGUMENT_KEYS))
_QUOTED_KEYS = tuple(quote + key + quote for key in _KEYS for quote in "\"'")
_FENCE = "```"
_WORD = re.compile(r"\w*")
_BETWEEN = re.compile(r"[\s,;]*")
# They open with Hermes's marker, and a model may keep to them whatever its prompt asks for.
_RELATIVES = TOOL_FORMATS["qwen-xml"], TOOL_FORMATS["glm-4.7"]

Read = Callable[[list[str]], Wait[list[ToolCall]]]


class Slips:
    """Only calls of `tools` are found. Where there are none, the source is left as it was."""

    def __init__(self, source: Source, form: ToolFormat, tools: Sequence[Tool]) -> None:
        self._source, self._form, self._tools = source, form, tools
        self._names = {tool.name for tool in tools}
        self._ends = [each.strip() for each in literals((form.closing or form.call)[-1:]) if "<" in each]
        self._preview = Preview(())

    def unmarked(self, output: Output, *ends: str) -> Wait[list[ToolCall]]:
        """An answer that is nothing but calls, as JSON or in a code fence, up to one of `ends`."""
        if self._form.bare and Slot.OBJECT in self._form.call and (yield from self._source.peek(self._form.bare)):
            self._preview = output.preview()  # it is the model's own form, and so a call even if prose follows
        return (yield from self._first_of((self._json_series, self._fenced), ends))

    def marked(self, malformed: str) -> Wait[list[ToolCall]]:
        """A second reading of the `malformed` call that has just been read."""
        if not self._source.may_reread:
            return []
        self._source.unread(malformed)
        self._preview = Preview(())
        others = [partial(self._formatted, form) for form in _RELATIVES if form is not self._form]
        calls = yield from self._first_of((self._json, *others), self._form.openers)
        if not calls:
            yield from self._source.accept(malformed)
        return calls

    def _first_of(self, readings: Sequence[Read], ends: Sequence[str]) -> Wait[list[ToolCall]]:
        source = self._source
        source.take_read()
        for read in readings if self._names else ():
            spent: list[str] = []
            with suppress(MalformedError):
                calls = yield from read(spent)
                if all(call.name in self._names for call in calls) and (
                    source.finished or (yield from source.peek(*ends))
                ):
                    return calls
            source.unread("".join(spent) + source.take_read())
        return []

    def _formatted(self, form: ToolFormat, spent: list[str]) -> Wait[list[ToolCall]]:
        calls: list[ToolCall] = []
        if (yield from self._source.peek(*form.openers)):
            yield from CallReader(self._source, form, self._tools).read(calls, spent, bare=False)
            yield from self._source.run()
        if not calls:
            raise MalformedError
        return calls

    def _fenced(self, spent: list[str]) -> Wait[list[ToolCall]]:
        source = self._source
        if not (yield from source.accept(_FENCE)):
            raise MalformedError
        yield from source.run(_WORD)
        yield from source.run()
        calls = yield from self._formatted(self._form, spent)
        while (yield from source.peek(*self._form.openers)):
            calls += yield from self._formatted(self._form, spent)
        yield from self._skip(_FENCE)
        return calls

    def _json_series(self, spent: list[str]) -> Wait[list[ToolCall]]:
        calls = yield from self._json(spent)
        while (yield from self._source.peek("{", _FENCE, *_OPENING_TAGS)):
            calls += yield from self._json(spent)
        return calls

    def _json(self, _: list[str]) -> Wait[list[ToolCall]]:
        """Objects, perhaps in a list, in a code fence, or after tags."""
        source, tags = self._source, (*_OPENING_TAGS, *self._form.openers)
        yield from self._skip(*tags)
        if fenced := (yield from source.accept(_FENCE)):
            yield from source.run(_WORD)
            yield from self._skip(*tags)
        listed = yield from source.accept("[")
        yield from source.run()
        calls = yield from self._object()
        while (yield from source.peek("{")):
            calls += yield from self._object()
        if listed and not (yield from source.accept("]")):
            raise MalformedError
        yield from self._skip("}", *_CLOSING_TAGS, *self._ends)
        if fenced:
            yield from source.accept(_FENCE)
            yield from self._skip(*_CLOSING_TAGS)
        return calls

    def _object(self) -> Wait[list[ToolCall]]:
        source = self._source
        if not (yield from source.accept("{")):
            raise MalformedError
        yield from source.run()
        if not (yield from source.peek(*_QUOTED_KEYS)):  # at once, so that an answer in JSON still streams
            raise MalformedError
        follower, self._preview = self._preview.follower(Slot.OBJECT), Preview(())
        text = yield from bracketed(source, "{", '"', "'", opened=True, forgiving=True, follower=follower)
        calls = self._calls_in(from_loose_json(text))
        yield from source.run(_BETWEEN)
        return calls

    def _calls_in(self, found: Any, depth: int = 2) -> list[ToolCall]:
        """Any key that no call has, such as a description, shows that it is data about a tool."""
        if not (isinstance(found, dict) and found.keys() <= _KEYS):
            raise MalformedError
        match [found[key] for key in _HOLDERS if isinstance(found.get(key), dict | list)]:
            case [held] if held and depth:
                items = held if isinstance(held, list) else [held]
                return [call for item in items for call in self._calls_in(item, depth - 1)]
        match [found[key] for key in (*_NAME_KEYS, *ARGUMENT_KEYS) if key in found]:
            case [str(name), arguments] if name in self._names and not found.keys().isdisjoint(ARGUMENT_KEYS):
                return [as_call(name, arguments)]
        raise MalformedError

    def _skip(self, *markers: str) -> Wait[None]:
        yield from self._source.run()
        while (yield from self._source.accept(*markers)):
            yield from self._source.run()
