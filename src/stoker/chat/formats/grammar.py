"""The grammar of a reply that must call a tool, or whose calls must match their schemas."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from stoker.chat.conversation import Tool
from stoker.chat.formats.arguments import Arguments
from stoker.chat.formats.pattern import Either, Pattern, Slot, Tags, ToolFormat
from stoker.chat.formats.writing import to_json, write
from stoker.chat.parsing.reply import Layout
from stoker.engine.grammar.json_grammar import json_value
from stoker.engine.grammar.lark import ANY_TEXT, Lark, quoted, regex, text_without
from stoker.engine.grammar.schema import normalise
from stoker.engine.request import SamplingParams


class _Expression(NamedTuple):
    """Among a pattern's literals, a piece of grammar."""

    text: str


def call_grammar(layout: Layout, special_ids: Mapping[str, int], params: SamplingParams, *, required: bool) -> str:
    """Unless a call is `required` the reply may be an answer instead, bound by whatever constraint `params` has."""
    lark, form, reasoning = Lark(special_ids), layout.form, layout.reasoning
    lead = reasoning.answer if reasoning and layout.start in ("before", "within") else ""
    closer = reasoning.wrappers[1] if reasoning and reasoning.answer and reasoning.wrappers else ""
    channels = bool(reasoning and reasoning.channels)
    answer = "" if required else _constraint(lark, params)
    calls: list[list[str | _Expression]]
    if answer and form.bare == "{":  # a call starts as a JSON answer does, so the lexer must cut both alike
        calls = [[_Expression(Arguments(lark, tool).json_call(form.arguments_key))] for tool in layout.tools]
    else:
        calls = [list(_pieces(form.call, form, tool, Arguments(lark, tool))) for tool in layout.tools]
    # Every call starts with the same literal, which has to be one terminal with any text before it.
    head = calls[0][0] if isinstance(calls[0][0], str) and form.call[0] is not Slot.NAME else ""
    rest = lark.either(_join(lark, each[1:] if head else each) for each in calls)
    more = f"({lark.literal(form.separator + head)} {rest})*" if layout.parallel_calls else ""
    opening = closer + write(form.opening, {}) + head
    ending = f"{rest} {more} {lark.literal(write(form.closing, {}))}"
    options = [f"{lark.literal(opening if channels else lead + opening)} {ending}"]
    if not required:
        text = text_without(form.openers)
        if form.bare:
            text += f" & ~(/\\s*/ {quoted(form.bare)} {ANY_TEXT})"
        if not answer and not channels and not opening.startswith(form.bare or "\0"):
            options = [f"{lark.literal(lead)} {lark.text_then(text, opening)} {ending}"]
        end = lark.literal(closer) if params.json_schema is None else lark.after_json(closer)
        options.append(f"{lark.literal(lead)} {answer or lark.terminal(text)} {end}")
    return lark.finish(lark.either(options))


def _pieces(pattern: Pattern, form: ToolFormat, tool: Tool, arguments: Arguments) -> Iterator[str | _Expression]:
    for item in pattern:
        match item:
            case Either():
                yield from _pieces(item.options[0], form, tool, arguments)
            case Slot.NAME:
                yield tool.name
            case Slot.NUMBER:
                yield _Expression("/[0-9]{1,4}/")
            case Slot.OBJECT:
                yield from ('{"name": "', f'{to_json(tool.name)[1:]}, "{form.arguments_key}": ')
                yield from (_Expression(arguments.json()), "}")
            case Slot.JSON:
                yield _Expression(arguments.json())
            case Slot.GEMMA:
                yield _Expression(arguments.gemma())
            case Slot.PYTHON:
                yield _Expression(arguments.python())
            case Tags():
                yield _Expression(arguments.tags(item))
            case str():
                yield item


def _join(lark: Lark, pieces: list[str | _Expression]) -> str:
    """Neighbouring literals become one, so that a name which starts another cannot mislead the lexer."""
    joined = []
    for is_literal, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        texts = [piece if isinstance(piece, str) else piece.text for piece in group]
        joined.append(lark.literal("".join(texts)) if is_literal else " ".join(texts))
    return " ".join(joined)


def _constraint(lark: Lark, params: SamplingParams) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if params.json_schema is not None:
        return json_value(lark, normalise(params.json_schema))
    if params.regex is not None:
        return lark.terminal(regex(params.regex))
    if params.choices is not None:
        return lark.terminal(" | ".join(map(quoted, params.choices)))
    return "" if params.grammar is None else lark.rule(f"%lark {{\n{any_to_lark(params.grammar)}\n}}")
