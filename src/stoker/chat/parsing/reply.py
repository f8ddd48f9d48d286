"""Splits a reply into reasoning, text and tool calls.

A call is given out only when it is whole, so that no client runs one that the model did not finish. Until then a
long one has a preview.
"""

import re

from stoker.chat.formats.pattern import Frame, ReasoningFormat, ReplyFormat
from stoker.chat.formats.table import THINK
from stoker.chat.parsing.calls import CallReader
from stoker.chat.parsing.channels import ChannelReader
from stoker.chat.parsing.drafts import Drafts
from stoker.chat.parsing.markdown import CodeTracker
from stoker.chat.parsing.output import Output, Parsed
from stoker.chat.parsing.slips import Slips
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.engine.request import FinishReason, ToolCall

_NEWLINES = re.compile(r"\n*")
_CUT_HEADER = re.compile(r"(?:assistant )?\S*")


class ReplyParser:
    def __init__(self, layout: ReplyFormat) -> None:
        self._layout, self._source = layout, Source()
        form, tools = layout.form, layout.tools
        self._names = {tool.name for tool in tools}
        self._output = Output(form.padding if tools else "", layout.parallel_calls, self._names)
        self._thoughts, self._text = self._output.thoughts, self._output.text
        self._reader, self._drafts = CallReader(self._source, form, tools), Drafts(form, tools)
        # A slip has got past the grammar, so a strict tool's arguments would be unchecked.
        self._slips = Slips(self._source, form, [tool for tool in tools if not tool.strict and not layout.constrained])
        self._openers = form.openers if tools else ()
        self._after_call = self._only_text = False
        self._code = CodeTracker()
        self._breaks: tuple[str, ...] = ()  # between messages
        if frame := layout.reasoning and layout.reasoning.frame:
            self._breaks, self._steps = (frame.start, frame.end), self._messages(frame)
        elif layout.reasoning and layout.reasoning.channels:
            self._steps = ChannelReader(self._source, self._output, tools).read(in_answer=layout.start == "answer")
        else:
            self._steps = self._reply()

    @property
    def call_count(self) -> int:
        return self._output.call_count

    def push(self, text: str, finish: FinishReason | None = None) -> Parsed:
        """What `text` settles. The last piece comes with `finish`."""
        if self._only_text:
            return Parsed("", text, ())
        self._source.feed(text)
        self._source.ended, self._source.cut = finish is not None, finish == "length"
        next(self._steps, None)
        if self._only_text or (finish and not (self._after_call and self._text.blank)):
            self._text.release()
        return self._output.take()

    def _reply(self) -> Wait[None]:
        source, reasoning, start = self._source, self._layout.reasoning, self._layout.start
        free = not self._layout.constrained
        # Some models reason although the prompt has closed their reasoning, or in tags that are not their own.
        if reasoning and (start == "before" or (start == "after" and free)):
            space = yield from source.run()
            opened = yield from source.accept(reasoning.start, *((THINK.start, reasoning.end) if free else ()))
            if opened == reasoning.end:
                start = "after"
            elif opened:
                start, reasoning = "within", reasoning if opened == reasoning.start else THINK
            else:
                source.unread(space)
        if reasoning and start == "within":
            yield from self._reasoning(reasoning)
        if start in ("within", "after"):
            yield from source.run(_NEWLINES)
        yield from self._answer(reasoning.wrappers if reasoning and (reasoning.answer or start != "before") else ())

    def _messages(self, frame: Frame) -> Wait[None]:
        """A call counts whomever its message is addressed to, since models get that wrong."""
        source = self._source
        if self._layout.start != "answer":
            yield from self._header(frame)
        while marker := (yield from source.pass_on(self._say, *self._breaks, *self._openers)):
            if marker == frame.start:
                yield from self._header(frame)
            elif marker == frame.end:
                yield from source.accept(marker)
            else:
                yield from self._marked_calls()

    def _header(self, frame: Frame) -> Wait[None]:
        """With its message, if that is reasoning."""
        source, self._code = self._source, CodeTracker()
        yield from source.run()
        yield from source.accept(frame.start)
        header = yield from source.until(*frame.bodies, *self._breaks, *self._openers)
        if body := (yield from source.accept(*frame.bodies)):
            if frame.thought in (body, *header.split()):
                self._thoughts.add("" if self._thoughts.blank else "\n")
                yield from source.pass_on(self._thoughts.add, *self._breaks)
        elif not (yield from source.peek(*self._openers)) and not (
            source.cut and source.exhausted and _CUT_HEADER.fullmatch(header)
        ):
            self._say(header.removeprefix("assistant"))  # the model wrote no header

    def _reasoning(self, form: ReasoningFormat) -> Wait[None]:
        """Calls within it count only if nothing but its end follows them. Otherwise the model was thinking aloud."""
        source = self._source
        yield from source.run(_NEWLINES)
        yield from source.accept(form.start)  # some models repeat the prompt's
        yield from source.run(_NEWLINES)
        if (yield from source.peek(*form.wrappers[:1])):
            return
        while (yield from source.pass_on(self._thoughts.add, form.end, *self._openers)) in self._openers:
            calls, text = yield from self._tentative_calls(form.end)
            closed = yield from source.accept(form.end)
            if closed:
                yield from source.run(_NEWLINES)
            if calls and source.finished:
                self._output.add_calls(calls)
                return
            self._thoughts.add(text)
            if closed:
                return
        yield from source.accept(form.end)

    def _tentative_calls(self, end: str = "") -> Wait[tuple[list[ToolCall], str]]:
        """Calls with only whitespace between them, and their text.

        If one is a draft there are none, and the text stops at the reasoning's `end` or at the next call.
        """
        source = self._source
        source.take_read()
        calls: list[ToolCall] = []
        spent: list[str] = []
        try:
            while (yield from source.peek(*self._openers)):
                section: list[ToolCall] = []
                count = len(spent)
                yield from self._reader.read(section, spent, bare=False)
                if any(self._drafts.swallows(each, end) for each in spent[count:]):
                    spent, draft = spent[:count], "".join(spent[count:])
                    break
                calls += section
                yield from source.run()
            else:
                return calls, "".join(spent) + source.take_read()
        except MalformedError:
            draft = source.take_read()
        text = "".join(spent) + draft
        at = text.find(end) if end else -1
        if at < 0:
            later = self._drafts.later_calls(draft) if source.may_reread else []
            at = len(text) - len(draft) + next(iter(later), len(draft))
        source.unread(text[at:])
        return [], text[:at]

    def _answer(self, wrappers: tuple[str, ...]) -> Wait[None]:
        source, form = self._source, self._layout.form
        if not self._layout.tools and not wrappers:
            self._only_text = True
            yield from source.pass_on(self._text.add)
        if wrappers:
            self._say((yield from source.run()))
            yield from source.accept(*wrappers)
        if self._layout.tools and self._layout.start != "answer":
            self._say((yield from source.run()))
            marked = yield from source.peek(*self._openers)
            if not marked and (calls := (yield from self._slips.unmarked(self._output, *wrappers))):
                self._called(calls)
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
            elif marker:
                yield from self._marked_calls()

    def _marked_calls(self) -> Wait[None]:
        return self._quoted_calls() if self._code.inside else self._try_calls(bare=False)

    def _quoted_calls(self) -> Wait[None]:
        """Calls within code are examples, unless the reply ends with them and so the code was only left open."""
        calls, text = yield from self._tentative_calls()
        if calls and self._source.finished and all(call.name in self._names for call in calls):
            self._called(calls)
        else:
            self._say(text)

    def _try_calls(self, *, bare: bool) -> Wait[None]:
        source = self._source
        source.take_read()
        calls: list[ToolCall] = []
        spent: list[str] = []
        try:
            yield from self._reader.read(calls, spent, bare=bare, live=self._output)
        except MalformedError:
            self._output.add_calls(calls)
            malformed = source.take_read()
            if (not bare or self._output.previewing) and source.cut and source.exhausted:
                self._called([])
            elif not (bare or calls) and (mended := (yield from self._slips.marked(malformed))):
                self._called(mended)
            else:
                self._output.drop_preview()
                self._say(malformed)
            return
        if calls and not any(call.name in self._names for call in calls):
            # The client can tell the model that there is no such tool. But if the answer goes on, it was an example.
            yield from source.run()
            if not (source.exhausted or (yield from source.peek(*self._openers, *self._breaks))):
                self._say("".join(spent) + source.take_read())
                return
        self._called(calls)

    def _say(self, text: str) -> None:
        self._code.add(text)
        self._text.add(text)

    def _called(self, calls: list[ToolCall]) -> None:
        self._output.add_calls(calls)
        self._text.blank = self._after_call = True
