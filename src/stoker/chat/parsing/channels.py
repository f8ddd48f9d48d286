"""Reads gpt-oss's messages, each with a header that gives its channel and its recipient."""

import re
from collections.abc import Sequence
from contextlib import suppress

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import Slot
from stoker.chat.parsing.calls import as_call
from stoker.chat.parsing.notations import bracketed, from_loose_json
from stoker.chat.parsing.output import Output
from stoker.chat.parsing.source import MalformedError, Source, Wait

_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_RECIPIENT = re.compile(r"(?:^|\s)to=([^\s<{]+)")
_HEADER = re.compile(rf"<\|start\|>(?:assistant|\w*)|{_CHANNEL.pattern} ?|<\|constrain\|> ?\w*")
_START, _BODY, _END = "<|start|>", "<|message|>", "<|end|>"
# All but the first are for a model that leaves that out.
_ENDS = (_END, "<|start|>assistant", "<|channel|>final<|message|>")


class ChannelReader:
    def __init__(self, source: Source, output: Output, tools: Sequence[Tool]) -> None:
        self._source, self._output = source, output
        self._tools = {tool.name: tool for tool in tools}

    def read(self, *, in_answer: bool) -> Wait[None]:
        source = self._source
        if in_answer:
            yield from source.pass_on(self._output.text.add, _END)
        while not source.exhausted:
            header = (yield from source.accept(_START)) or ""
            header += yield from source.until(_BODY, _END, _START)
            if (yield from source.accept(_BODY)):
                yield from self._message(header)
                yield from source.accept(_END, "<|call|>")
            else:
                ended = yield from source.accept(_END)
                yield from source.peek(_START)  # to know whether it is the last
                self._broken_message(header, cut=not ended and source.cut and source.exhausted)

    def _message(self, header: str) -> Wait[None]:
        source, output = self._source, self._output
        recipient = next(iter(_RECIPIENT.findall(header)), "assistant")
        if recipient == "assistant":
            self._think(_HEADER.sub("", _RECIPIENT.sub("", header)).strip().removeprefix("json"))
        if self._tools and (recipient.startswith("functions.") or recipient in self._tools):
            yield from self._call(recipient.removeprefix("functions."))
        elif recipient != "assistant" and not recipient.startswith("functions."):
            yield from source.until(_END)  # for a built-in tool, which no client has
        elif (channel := _channel_of(header)) in ("", "commentary", "final"):
            yield from source.pass_on(output.text.add, *(_ENDS if channel == "commentary" else (_END,)))
        else:
            output.thoughts.add("" if output.thoughts.blank else "\n")
            yield from source.pass_on(output.thoughts.add, *_ENDS)

    def _broken_message(self, header: str, *, cut: bool) -> None:
        """One that lacks <|message|>, so that its body is in its header."""
        recipient, channel, body = _RECIPIENT.search(header), _channel_of(header), _HEADER.sub("", header)
        if cut and (recipient or "<|" in body or ("<|" in header and body.strip() in ("t", "to", "to="))):
            return
        tool = self._tools.get(recipient[1].removeprefix("functions.")) if recipient else None
        if tool and not tool.strict:
            with suppress(MalformedError):
                self._output.add_calls([as_call(tool.name, from_loose_json("".join(header.partition("{")[1:])))])
                return
        unfinished = channel == "analysis" or (cut and channel)
        if channel == "final" or (self._source.exhausted and not unfinished):
            self._output.text.add(body)
        else:
            self._think(body.strip())

    def _think(self, text: str) -> None:
        thoughts = self._output.thoughts
        if text:
            thoughts.add(text if thoughts.blank else f"\n{text}")

    def _call(self, name: str) -> Wait[None]:
        source = self._source
        source.take_read()
        preview = self._output.preview()
        preview.begin(name)
        try:
            text = yield from bracketed(source, "{", '"', follower=preview.follower(Slot.JSON))
            self._output.add_calls([as_call(name, from_loose_json(text))])
            yield from source.run()
        except MalformedError:
            yield from source.until(_END)
            text = source.take_read()
            if source.may_reread and (later := text.find(_END + _START)) >= 0:  # an open string ran past its message
                source.unread(text[later:])
                text = text[:later]
            if not (source.cut and source.exhausted):
                self._output.drop_preview()
                self._output.text.add(text)


def _channel_of(header: str) -> str:
    return next(reversed(_CHANNEL.findall(header)), "")
