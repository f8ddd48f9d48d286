"""Tool calls as a model of some format would write them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.chat.formats.pattern import GEMMA_QUOTE, Either, Pattern, Slot, Tags, ToolFormat
from stoker.chat.schema import type_of


def write_calls(form: ToolFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """`calls` are names with their arguments."""
    form = form.written
    written = (_call(form, *call, number) for number, call in enumerate(calls))
    return write(form.opening, {}) + form.separator.join(written) + write(form.closing, {})


def write(pattern: Pattern, slots: Mapping[Slot, str], arguments: Mapping[str, Any] | None = None) -> str:
    def text(item: str | Slot | Either | Tags) -> str:
        match item:
            case Slot():
                return slots[item]
            case Either():
                return write(item.options[0], slots, arguments)
            case Tags():
                return "".join(_tag(item, *each) for each in (arguments or {}).items()) + item.end
        return item

    return "".join(map(text, pattern))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def object_start(form: ToolFormat, name: str) -> str:
    """An `OBJECT`, up to its arguments."""
    return f'{{"name":{form.space}{to_json(name)},{form.space}"{form.arguments_key}":{form.space}'


def _call(form: ToolFormat, name: str, arguments: Mapping[str, Any], number: int) -> str:
    slots = {
        Slot.NAME: name,
        Slot.NUMBER: str(number),
        Slot.OBJECT: object_start(form, name) + to_json(arguments) + "}",
        Slot.JSON: to_json(arguments),
        Slot.GEMMA: _gemma(arguments),
        Slot.PYTHON: f"({', '.join(f'{key}={to_json(value)}' for key, value in arguments.items())})",
    }
    return write(form.call, slots, arguments)


def _tag(tags: Tags, key: str, value: object) -> str:
    opening = write(tags.opening, {Slot.KEY: tags.escape(key), Slot.KIND: tags.kinds.get(type_of(value), "")})
    return opening + tags.pad + (value if isinstance(value, str) else to_json(value)) + tags.pad + tags.closing


def _gemma(value: object) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    return f"[{','.join(map(_gemma, value))}]" if isinstance(value, list) else to_json(value)
