"""Splits a reply into reasoning, text and tool calls.

A call is given out only when it is whole, so that no client runs one that the model did not finish.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.chat.conversation import Tool, ToolCall
from stoker.chat.formats.pattern import ReasoningFormat, ToolFormat, has_tags
from stoker.chat.formats.table import THINK
from stoker.chat.parsing.calls import CallReader, as_call
from stoker.chat.parsing.markdown import CodeTracker
from stoker.chat.parsing.slips import OPENING_TAGS, json_calls
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.chat.parsing.values import bracketed, from_json

# Where the prompt leaves off: before any reasoning, within it, just after it, or within the answer.
Start = Literal["before", "within", "after", "answer"]

_SPACE = " \t\r\n"
_WORD = re.compile(r"\w*")
_NEWLINES = re.compile(r"\n*")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_RECIPIENT = re.compile(r"(?:^|\s)to=([^\s<]+)")
_HEADER = re.compile(rf"<\|start\|>(?:assistant|\w*)|{_CHANNEL.pattern} ?|<\|constrain\|> ?\w*")
# The last two are for a model that leaves out the first.
_MESSAGE_ENDS = ("<|end|>", "<|start|>assistant", "<|channel|>final<|message|>")


@dataclass(frozen=True)
class Layout:
    """What a reply may hold. Calls are looked for only if there are `tools`.

    A `constrained` answer is never taken for a call that has slipped out of its format.
    """

    form: ToolFormat
    tools: Sequence[Tool] = ()
    reasoning: ReasoningFormat | None = None
    start: Start = "before"
    parallel_calls: bool = True
    constrained: bool = False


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
        self._after_call = self._only_text = False
        self._code = CodeTracker()
        self._names = {tool.name for tool in layout.tools}
        # A slip has got past the grammar, so a strict tool's arguments would be unchecked.
        self._lenient = {tool.name for tool in layout.tools if not tool.strict and not layout.constrained}
        self._steps = self._channels() if layout.reasoning and layout.reasoning.channels else self._reply()

    def push(self, text: str, finish: Literal["stop", "length"] | None = None) -> Parsed:
        """What `text` settles. The last piece comes with `finish`."""
        if self._only_text:
            return Parsed("", text, ())
        self._source.feed(text)
        self._source.ended, self._source.cut = finish is not None, finish == "length"
        next(self._steps, None)
        if self._only_text or (finish and not (self._after_call and self._text.blank)):
            self._text.release()
        calls, self._calls = tuple(self._calls), []
        return Parsed(self._thoughts.take(), self._text.take(), calls)

    def _reply(self) -> Wait[None]:
        source, reasoning, start = self._source, self._layout.reasoning, self._layout.start
        if reasoning and start == "before":
            space, habit = (yield from source.run()), () if self._layout.constrained else (THINK.start,)
            if opened := (yield from source.accept(reasoning.start, *habit)):
                start, reasoning = "within", reasoning if opened == reasoning.start else THINK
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
            spent: list[str] = []
            try:
                calls = yield from self._series(spent)
            except MalformedError:
                self._abandon("".join(spent), source.take_read(), form)
                continue
            if drafts := [at for at, text in enumerate(spent) if self._swallows(text, form)]:
                source.unread("".join(spent[drafts[0] + 1 :]) + source.take_read())
                self._abandon("".join(spent[: drafts[0]]), spent[drafts[0]], form)
                continue
            spent.append(source.take_read())
            closed = yield from source.accept(form.end)
            yield from source.run(_NEWLINES)
            if self._finished:
                self._give(calls)
                return
            self._thoughts.add("".join(spent))
            if closed:
                return
        yield from source.accept(form.end)

    def _series(self, spent: list[str]) -> Wait[list[ToolCall]]:
        """Calls with only whitespace between them."""
        calls: list[ToolCall] = []
        while (yield from self._source.peek(*self._openers)):
            section: list[ToolCall] = []
            yield from self._reader.read(section, spent, bare=False)
            calls += section
            yield from self._source.run()
        return calls

    def _swallows(self, call: str, form: ReasoningFormat) -> bool:
        """Whether what read as one call is a draft, whose open value ran on into a later call."""
        at = self._later_call(call)
        return at < len(call) and (has_tags(self._layout.form.call) or form.end in call[:at])

    def _abandon(self, whole: str, draft: str, form: ReasoningFormat) -> None:
        """The text is reasoning after all, up to the reasoning's end or to a call that the draft ran into."""
        text = whole + draft
        at = text.find(form.end)
        at = at if at >= 0 else len(whole) + self._later_call(draft)
        self._thoughts.add(text[:at])
        self._source.unread(text[at:])

    def _later_call(self, text: str) -> int:
        """Where the last call after the first begins, or else the text's end."""
        starts = [each.start() for each in re.finditer(rf"(?:(?:{'|'.join(map(re.escape, self._openers))})\s*)+", text)]
        return starts[-1] if starts and text[: starts[-1]].strip() else len(text)

    def _answer(self, wrappers: tuple[str, ...]) -> Wait[None]:
        source, form = self._source, self._layout.form
        if not self._layout.tools and not wrappers:
            self._only_text = True
            yield from source.pass_on(self._text.add)
        if wrappers:
            self._say((yield from source.run()))
            yield from source.accept(*wrappers)
        if self._layout.start != "answer":
            yield from self._unmarked_calls(*wrappers)
        while not source.exhausted:
            if self._openers and form.bare and self._text.blank and self._layout.start != "answer":
                self._say((yield from source.run()))
                if self._after_call and (yield from source.accept(form.separator.strip())):
                    yield from source.run()
                if (yield from source.peek(form.bare)) and not (yield from source.peek(*self._openers, *wrappers)):
                    yield from self._try_calls(bare=True)
                    continue
            marker = yield from source.pass_on(self._say, *wrappers, *self._openers)
            if marker in wrappers:
                yield from source.accept(*wrappers)
            elif marker and self._code.inside:
                yield from self._quoted_calls()
            elif marker:
                yield from self._try_calls(bare=False)

    def _say(self, text: str) -> None:
        self._code.add(text)
        self._text.add(text)

    def _unmarked_calls(self, *ends: str) -> Wait[None]:
        """An answer that is nothing but calls of offered tools, as JSON or in a code fence, is those calls."""
        source = self._source
        if not self._layout.tools or self._layout.constrained:
            return
        self._say((yield from source.run()))
        if (yield from source.peek(*self._openers)):
            return
        source.take_read()
        for read in (self._json_calls, self._fenced_calls):
            spent: list[str] = []
            with suppress(MalformedError):
                calls = yield from read(spent)
                if self._finished or (yield from source.peek(*ends)):
                    self._called(calls)
                    return
            source.unread("".join(spent) + source.take_read())

    def _json_calls(self, _: list[str]) -> Wait[list[ToolCall]]:
        calls = yield from json_calls(self._source, self._lenient, self._openers)
        while (yield from self._source.peek("{", "```", *OPENING_TAGS)):
            calls += yield from json_calls(self._source, self._lenient, self._openers)
        return calls

    def _fenced_calls(self, spent: list[str]) -> Wait[list[ToolCall]]:
        source = self._source
        if not (yield from source.accept("```")):
            raise MalformedError
        yield from source.run(_WORD)
        yield from source.run()
        calls = yield from self._series(spent)
        if not self._offered(calls):
            raise MalformedError
        yield from source.accept("```")
        yield from source.run()
        return calls

    def _quoted_calls(self) -> Wait[None]:
        """Calls within code are examples, unless the reply ends with them and so the code was only left open."""
        spent: list[str] = []
        self._source.take_read()
        with suppress(MalformedError):
            calls = yield from self._series(spent)
            if self._finished and self._offered(calls):
                self._called(calls)
                return
        self._say("".join(spent) + self._source.take_read())

    def _try_calls(self, *, bare: bool) -> Wait[None]:
        source = self._source
        source.take_read()
        calls: list[ToolCall] = []
        spent: list[str] = []
        try:
            yield from self._reader.read(calls, spent, bare=bare)
        except MalformedError:
            self._give(calls)
            if not bare and source.cut and source.exhausted:
                self._called([])
            elif bare or calls:
                self._say(source.take_read())
            else:
                yield from self._slipped_calls(source.take_read())
            return
        if calls and not any(call.name in self._names for call in calls):
            # The client can tell the model that there is no such tool. But if the answer goes on, it was an example.
            yield from source.run()
            if not (source.exhausted or (yield from source.peek(*self._openers))):
                self._say("".join(spent) + source.take_read())
                return
        self._called(calls)

    def _slipped_calls(self, malformed: str) -> Wait[None]:
        """Reads again, more leniently, what began with a call's marker."""
        source = self._source
        source.unread(malformed)
        with suppress(MalformedError):
            calls = yield from json_calls(source, self._lenient, self._openers)
            if self._finished or (yield from source.peek(*self._openers)):
                self._called(calls)
                return
        source.unread(source.take_read())
        yield from source.accept(malformed)
        self._say(malformed)

    @property
    def _finished(self) -> bool:
        return self._source.exhausted and not self._source.cut

    def _offered(self, calls: list[ToolCall]) -> bool:
        return bool(calls) and all(call.name in self._names for call in calls)

    def _called(self, calls: list[ToolCall]) -> None:
        self._give(calls)
        self._text.blank = self._after_call = True

    def _give(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if self._layout.parallel_calls or not self.call_count:
                self._calls.append(call)
                self.call_count += 1

    def _channels(self) -> Wait[None]:
        """gpt-oss writes messages, each with a header that gives its channel and its recipient."""
        source = self._source
        if self._layout.start == "answer":
            yield from source.pass_on(self._text.add, "<|end|>")
        while not source.exhausted:
            header = yield from source.until("<|message|>", "<|end|>")
            if (yield from source.accept("<|message|>")) is None:
                yield from self._broken_message(header)
                continue
            recipient = next(iter(_RECIPIENT.findall(header)), "assistant")
            if recipient == "assistant":
                self._think(_HEADER.sub("", _RECIPIENT.sub("", header)).strip().removeprefix("json"))
            if self._names and (recipient.startswith("functions.") or recipient in self._names):
                yield from self._channel_call(recipient.removeprefix("functions."))
            elif recipient != "assistant" and not recipient.startswith("functions."):
                yield from source.until("<|end|>")  # for a built-in tool, which no client has
            elif _channel_of(header) not in ("", "commentary", "final"):
                self._thoughts.add("" if self._thoughts.blank else "\n")
                yield from source.pass_on(self._thoughts.add, *_MESSAGE_ENDS)
            else:
                yield from source.pass_on(self._text.add, "<|end|>")
            yield from source.accept("<|end|>", "<|call|>")

    def _broken_message(self, header: str) -> Wait[None]:
        """One that lacks <|message|>, so that its body is in its header."""
        source = self._source
        ended = yield from source.accept("<|end|>")
        yield from source.peek("<|start|>")  # to know whether it is the last
        recipient, channel, body = _RECIPIENT.search(header), _channel_of(header), _HEADER.sub("", header)
        if not ended and source.cut and ("<|" in header or recipient):
            return
        if recipient and (name := recipient[1].partition("{")[0].removeprefix("functions.")) in self._lenient:
            with suppress(MalformedError):
                self._give([as_call(name, from_json("".join(header.partition("{")[1:])))])
                return
        if channel == "final" or (source.exhausted and channel != "analysis"):
            self._text.add(body)
        else:
            self._think(body.strip())

    def _think(self, text: str) -> None:
        if text:
            self._thoughts.add(text if self._thoughts.blank else f"\n{text}")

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


def _channel_of(header: str) -> str:
    return next(reversed(_CHANNEL.findall(header)), "")
