"""Splits a reply into reasoning, text and tool calls.

A call is given out only when it is whole, so that no client runs one that the model did not finish.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.chat.conversation import Tool, ToolCall
from stoker.chat.formats.pattern import ReasoningFormat, ToolFormat
from stoker.chat.parsing.calls import CallReader, as_call
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.chat.parsing.values import bracketed, from_json

# Where the prompt leaves off: before any reasoning, within it, just after it, or within the answer.
Start = Literal["before", "within", "after", "answer"]

_SPACE = " \t\r\n"
_NEWLINES = re.compile(r"\n*")
_CHANNEL = re.compile(r"<\|channel\|>(\w*)")
_RECIPIENT = re.compile(r"(?:^|\s)to=([^\s<]+)")
_HEADER = re.compile(r"<\|start\|>\w*|<\|channel\|>\w* ?|<\|constrain\|>\w*")


@dataclass(frozen=True)
class Layout:
    """What a reply may hold. Calls are looked for only if there are `tools`."""

    form: ToolFormat
    tools: Sequence[Tool] = ()
    reasoning: ReasoningFormat | None = None
    start: Start = "before"
    parallel_calls: bool = True


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class _Outlet:
    """Text on its way out. Whitespace at its end is held, in case it only parts the text from a marker."""

    def __init__(self, padding: str) -> None:
        self.blank = True  # nothing but whitespace since the start, or since a call
        self._padding = padding
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        self.blank = self.blank and not text.strip(_SPACE)
        if kept := "" if self.blank else text.rstrip(self._padding):
            self.release()
            self._ready.append(kept)
        self._held.append(text[len(kept) :])

    def release(self) -> None:
        self._ready += self._held
        self._held = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class ReplyParser:
    def __init__(self, layout: Layout) -> None:
        self.call_count = 0
        self._layout, self._source = layout, Source()
        self._reader = CallReader(self._source, layout.form, layout.tools)
        self._openers = layout.form.openers if layout.tools else ()
        self._thoughts, self._text = _Outlet("\n"), _Outlet(layout.form.padding if layout.tools else "")
        self._calls: list[ToolCall] = []
        self._after_call = False
        self._steps = self._channels() if layout.reasoning and layout.reasoning.channels else self._reply()

    def push(self, text: str, finish: Literal["stop", "length"] | None = None) -> Parsed:
        """What `text` settles. The last piece comes with `finish`."""
        self._source.feed(text)
        self._source.ended, self._source.cut = finish is not None, finish == "length"
        next(self._steps, None)
        if finish and not (self._after_call and self._text.blank):
            self._text.release()
        calls, self._calls = tuple(self._calls), []
        return Parsed(self._thoughts.take(), self._text.take(), calls)

    def _reply(self) -> Wait[None]:
        source, reasoning, start = self._source, self._layout.reasoning, self._layout.start
        if reasoning and start == "before":
            space = yield from source.run()
            if (yield from source.accept(reasoning.start)):
                start = "within"
            else:
                source.unread(space)
        if reasoning and start == "within":
            yield from self._reasoning(reasoning)
        if start in ("within", "after"):
            yield from source.run(_NEWLINES)
        yield from self._answer(reasoning.wrappers if reasoning and (reasoning.answer or start != "before") else ())

    def _reasoning(self, form: ReasoningFormat) -> Wait[None]:
        """Calls within it count only if nothing but its end follows them. Otherwise the model was thinking aloud."""
        source = self._source
        yield from source.run(_NEWLINES)
        yield from source.accept(form.start)  # some models repeat the prompt's
        yield from source.run(_NEWLINES)
        if (yield from source.peek(*form.wrappers[:1])):
            return
        while (yield from source.pass_on(self._thoughts.add, form.end, *self._openers)) in self._openers:
            source.take_read()
            calls: list[ToolCall] = []
            spent: list[str] = []
            try:
                while (yield from source.peek(*self._openers)):
                    section: list[ToolCall] = []
                    yield from self._reader.read(section, spent, bare=False)
                    calls += section
                    yield from source.run()
            except MalformedError:
                thought, end, rest = ("".join(spent) + source.take_read()).partition(form.end)
                source.unread(end + rest)
                self._thoughts.add(thought)
                continue
            spent.append(source.take_read())
            closed = yield from source.accept(form.end)
            yield from source.run(_NEWLINES)
            if source.exhausted and not source.cut:
                self._give(calls)
                return
            self._thoughts.add("".join(spent))
            if closed:
                return
        yield from source.accept(form.end)

    def _answer(self, wrappers: tuple[str, ...]) -> Wait[None]:
        source, form = self._source, self._layout.form
        while not source.exhausted:
            if self._openers and form.bare and self._text.blank and self._layout.start != "answer":
                self._text.add((yield from source.run()))
                if self._after_call and (yield from source.accept(form.separator.strip())):
                    yield from source.run()
                if (yield from source.peek(form.bare)) and not (yield from source.peek(*self._openers, *wrappers)):
                    yield from self._try_calls(bare=True)
                    continue
            marker = yield from source.pass_on(self._text.add, *wrappers, *self._openers)
            if marker in wrappers:
                yield from source.accept(*wrappers)
            elif marker:
                yield from self._try_calls(bare=False)

    def _try_calls(self, *, bare: bool) -> Wait[None]:
        source = self._source
        source.take_read()
        calls: list[ToolCall] = []
        try:
            yield from self._reader.read(calls, [], bare=bare)
        except MalformedError:
            self._give(calls)
            if bare or not (source.cut and source.exhausted):
                self._text.add(source.take_read())
                return
        else:
            self._give(calls)
        self._text.blank = self._after_call = True

    def _give(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if self._layout.parallel_calls or not self.call_count:
                self._calls.append(call)
                self.call_count += 1

    def _channels(self) -> Wait[None]:
        """gpt-oss writes messages, each with a header that gives its channel and its recipient."""
        source, names = self._source, [tool.name for tool in self._layout.tools]
        if self._layout.start == "answer":
            yield from source.pass_on(self._text.add, "<|end|>")
        while not source.exhausted:
            header = yield from source.until("<|message|>", "<|end|>")
            if (yield from source.accept("<|message|>", "<|end|>")) != "<|message|>":
                if not (source.cut and source.exhausted and ("<|" in header or _RECIPIENT.search(header))):
                    self._text.add(_HEADER.sub("", header))
                continue
            recipient = next(iter(_RECIPIENT.findall(header)), "assistant")
            if names and (recipient.startswith("functions.") or recipient in names):
                yield from self._channel_call(recipient.removeprefix("functions."))
            elif recipient != "assistant" and not recipient.startswith("functions."):
                yield from source.until("<|end|>")  # for a built-in tool, which no client has
            elif _CHANNEL.findall(header)[-1:] == ["analysis"]:
                self._thoughts.add("" if self._thoughts.blank else "\n")
                yield from source.pass_on(self._thoughts.add, "<|end|>")
            else:
                yield from source.pass_on(self._text.add, "<|end|>")
            yield from source.accept("<|end|>", "<|call|>")

    def _channel_call(self, name: str) -> Wait[None]:
        source = self._source
        source.take_read()
        try:
            self._give([as_call(name, from_json((yield from bracketed(source, "{", '"'))))])
            yield from source.run()
        except MalformedError:
            yield from source.until("<|end|>")
            if not (source.cut and source.exhausted):
                self._text.add(source.take_read())
