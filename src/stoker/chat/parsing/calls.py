"""Reads tool calls by following their format's patterns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import Either, Pattern, Slot, Tags, ToolFormat, first_literals
from stoker.chat.formats.writing import to_json, write
from stoker.chat.parsing.notations import ARGUMENT_KEYS, NOTATIONS, bracketed, from_json, typed
from stoker.chat.parsing.output import Output
from stoker.chat.parsing.preview import BareMember, Preview, is_text
from stoker.chat.parsing.source import MalformedError, Source, Wait
from stoker.chat.schema import Schema, other_properties, properties_of, types_of
from stoker.engine.request import ToolCall

_LABELS = ("id", "type")
_WORD = re.compile(r"[\w./-]*")


@dataclass
class _Found:
    slots: dict[Slot, str] = field(default_factory=dict)
    arguments: Any = None
    rest: dict[str, Any] = field(default_factory=dict)  # of an object that has no key for arguments


class CallReader:
    def __init__(self, source: Source, form: ToolFormat, tools: Sequence[Tool]) -> None:
        self._source, self._form = source, form
        self._tools = {tool.name: tool for tool in tools}
        self._preview = Preview(())

    def read(self, calls: list[ToolCall], spent: list[str], *, bare: bool, live: Output | None = None) -> Wait[None]:
        """Reads a call, or a section of them. Whole ones go to `calls`, and their text to `spent`, even if it raises.

        Without a marker, only an offered tool makes a call: anything else is an answer that looks like one.
        `live` is shown the calls as they are written, up to the first that may yet turn out to be text.
        """
        source, form = self._source, self._form
        markers, closers = first_literals(form.call), first_literals(form.closing)
        pending: list[ToolCall] = []
        yield from self._match(form.opening, _Found())
        while not (yield from self._closes(closers, bool(calls or pending))):
            if calls or pending:
                yield from source.accept(form.separator.strip())
            if closers and markers:
                yield from source.until(*markers, *closers)
            self._preview = live.preview() if live else Preview(())
            pending.append((yield from self._call(bare)))
            if live and markers and pending[0].name in self._tools:
                live.add_calls(pending)
            else:
                live = None
            if markers:  # otherwise they are the items of one list, which stands or falls whole
                calls.append(pending.pop())
                spent.append(source.take_read())
            if not closers:
                break
        if bare and not (calls or pending):
            raise MalformedError
        yield from self._match(form.closing, _Found(arguments={}))
        calls += pending
        spent.append(source.take_read())

    def _closes(self, closers: tuple[str, ...], any_calls: bool) -> Wait[bool]:
        if not closers:
            return False
        yield from self._source.run()
        return bool((yield from self._source.peek(*closers))) or (any_calls and self._source.exhausted)

    def _call(self, bare: bool) -> Wait[ToolCall]:
        found = _Found()
        yield from self._match(self._form.call, found)
        name = self._offered(found.slots[Slot.NAME])
        if bare and (name not in self._tools or found.arguments is None):
            raise MalformedError
        if found.arguments is None:
            # Beside the name is the only other place for arguments. A call without them would run on its defaults.
            known = properties_of(self._tools[name].parameters) if name in self._tools else {}
            found.arguments = {key: each for key, each in found.rest.items() if key in known or key not in _LABELS}
        return as_call(name, found.arguments)

    def _offered(self, name: str) -> str:
        short = name.removeprefix("functions.")
        return short if name not in self._tools and short in self._tools else name

    def _match(self, pattern: Pattern, found: _Found) -> Wait[None]:
        source = self._source
        for index, item in enumerate(pattern):
            match item:
                case str():
                    yield from source.run()
                    # A model that has written its arguments and stops has made its call.
                    stopped = source.exhausted and not source.cut and found.arguments is not None
                    if not stopped and (yield from source.accept(item.strip())) is None:
                        raise MalformedError
                case Either():
                    yield from source.run()
                    options = {next(iter(first_literals(each)), ""): each for each in item.options}
                    first = yield from source.peek(*options)
                    if first is None or (source.exhausted and source.cut):
                        raise MalformedError
                    yield from self._match(options[first], found)
                case Slot.NAME | Slot.NUMBER:
                    yield from source.run()
                    known = (yield from source.accept(*self._tools)) if item is Slot.NAME else None
                    found.slots[item] = (known or "") + (yield from source.run(_WORD))
                    if item is Slot.NAME:
                        self._preview.begin(self._offered(found.slots[item]))
                case Slot.KEY | Slot.KIND:
                    found.slots[item] = (yield from source.until(*first_literals(pattern[index + 1 :]), "\n")).strip()
                case Slot.OBJECT:
                    call = yield from self._bracketed(item)
                    found.slots[Slot.NAME] = name if isinstance(name := call.pop("name", ""), str) else ""
                    key = next((each for each in ARGUMENT_KEYS if each in call), None)
                    found.arguments, found.rest = call.pop(key, None), {} if key else call
                case Slot():
                    found.arguments = yield from self._bracketed(item)
                case Tags():
                    tool = self._tools.get(self._offered(found.slots[Slot.NAME]))
                    found.arguments = yield from self._tags(item, tool.parameters if tool else {})

    def _bracketed(self, slot: Slot) -> Wait[Any]:
        notation, follower = NOTATIONS[slot], self._preview.follower(slot)
        text = yield from bracketed(
            self._source, notation.opening, *notation.quotes, inner_quotes=self._form.inner_quotes, follower=follower
        )
        return notation.read(text)

    def _tags(self, tags: Tags, schema: Schema) -> Wait[dict[str, Any]]:
        source, properties, others = self._source, properties_of(schema), other_properties(schema)
        texts: dict[str, str] = {}
        kinds: dict[str, str | None] = {}

        def types(key: str) -> set[str]:
            if kinds.get(key):
                return {"string"} if kinds[key] == tags.kinds["string"] else set()
            return types_of(properties.get(key, others), schema)

        def value(key: str) -> Any:
            text, allowed = texts[key].removeprefix(tags.pad).removesuffix(tags.pad), types(key)
            return text if is_text(text, allowed) else typed(text, allowed)

        yield from source.run()
        while not (yield from source.accept(tags.end.strip())):
            found = _Found()
            yield from self._match(tags.opening, found)
            key = tags.unescape(found.slots[Slot.KEY])
            kinds[key] = found.slots.get(Slot.KIND)
            member = BareMember(self._preview, f"{', ' if texts else '{'}{to_json(key)}: ", types(key), tags.pad)
            texts[key] = yield from self._value(tags, member.add)
            member.end(value(key))
        if tags.pad:
            _split_unclosed(tags, texts, [key for key in properties if key not in texts])
        return {key: value(key) for key in texts}

    def _value(self, tags: Tags, follower: Callable[[str], None]) -> Wait[str]:
        """Values are not escaped, so a closing tag ends one only if another argument or the call's end follows."""
        source, closing, end = self._source, tags.closing.strip(), tags.end.strip()
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            follower(piece)

        doubts = (end, *first_literals(tags.opening)) if tags.pad else (end,)  # the value may prove to end there
        while marker := (yield from source.pass_on(add, closing, *doubts)):
            if marker != closing:
                self._preview.stop()
                doubts = ()
                continue
            yield from source.accept(closing)
            space = yield from source.run()
            if (yield from source.peek(*first_literals(tags.opening), end)):
                return "".join(pieces)
            add(closing + space)
        # The reply is over. If it ends as a call does, the model left out the last closing tag.
        text, ended, rest = "".join(pieces).rpartition(end)
        if source.cut or not ended or not write(self._form.call[-1:], {}).strip().endswith(rest.strip()):
            raise MalformedError
        source.unread(end + rest)
        return text


def _split_unclosed(tags: Tags, texts: dict[str, str], missing: list[str]) -> None:
    """A line that opens an argument which the call otherwise lacks shows that a closing tag was left out."""
    for key in missing:
        opening = tags.pad + write(tags.opening, {Slot.KEY: key})
        if holder := next((name for name, text in texts.items() if opening + tags.pad in text), None):
            before, _, after = texts[holder].partition(opening + tags.pad)
            texts[holder], texts[key] = before + tags.pad, tags.pad + after


def as_call(name: str, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # JSON within JSON, as on the wire
        arguments = from_json(arguments)
    if not name or not isinstance(arguments, dict | None):
        raise MalformedError
    return ToolCall(name, to_json(arguments or {}))
