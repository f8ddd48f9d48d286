"""The grammar of a reply that must call a tool, or whose calls must match their schemas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import GEMMA_QUOTE, Either, Pattern, ReplyFormat, Slot, Tags, ToolFormat
from stoker.chat.formats.tool_schema import UNUSABLE, enforced_schema, refusal
from stoker.chat.formats.writing import object_start, write
from stoker.engine.grammar.json_grammar import JsonGrammar, Nodes, Unnamed, choices, json_value
from stoker.engine.grammar.lark import ANY_TEXT, Lark, quoted, regex, text_without
from stoker.engine.grammar.schema import Schema, normalise
from stoker.engine.request import SamplingParams

_WORD = r"/[A-Za-z_][A-Za-z0-9_]*/"
_GEMMA_NAME = r'/[^\s{}\[\],:"<]([^{}\[\],:"<\x00-\x1F]*[^\s{}\[\],:"<])?/'  # all that its parser reads
_TAG_NAME = r"/[\w.:-]+/"
_NAME_HERE = "\0"


class Arguments:
    """A tool has only the arguments that its schema names, unless the schema speaks of others."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool

    def json(self) -> str:
        return self._each_object(JsonGrammar, lambda grammar, nodes: grammar.object(nodes, closed=True))

    def json_call(self, key: str) -> str:
        """One object that holds the tool's name, and its arguments under `key`."""
        grammar = JsonGrammar(self._lark, {})
        return grammar.record({"name": grammar.value([{"const": self._tool.name}]) or "", key: self.json()})

    def gemma(self) -> str:
        return self._each_object(_GemmaGrammar, lambda grammar, nodes: grammar.object(nodes, closed=True))

    def python(self) -> str:
        """The parser takes JSON's spelling of a value as well as Python's."""
        lark = self._lark

        def arguments(grammar: JsonGrammar, nodes: Nodes) -> str | None:
            def named(name: str, schemas: Nodes) -> str | None:
                return (value := grammar.value(schemas)) and f'{quoted(name)} "=" {value}'

            def unnamed(each: Unnamed) -> str | None:
                key, value = grammar.bare_name(each, _WORD), grammar.value(each.value)
                return key and value and f'{key} "=" {value}'

            members = grammar.members(nodes, named, unnamed, closed=True)
            inner = members and lark.members(members, '"," " "?', '")"')
            return inner and f'"(" {inner}'

        return self._each_object(JsonGrammar, arguments)

    def tags(self, tags: Tags) -> str:
        lark, closing = self._lark, tags.pad + tags.closing

        def arguments(grammar: JsonGrammar, nodes: Nodes) -> str | None:
            def tag(name: str, schemas: Nodes, spell: Callable[[str], str]) -> str | None:
                options = []
                for kind, own in grammar.alternatives(schemas):
                    if kind == "string":
                        value = _bare_string(lark, grammar, own, closing)
                    else:
                        value = (value := grammar.typed(kind, own)) and f"{value} {lark.after_json(closing)}"
                    if value:
                        word = tags.kinds.get("number" if kind == "integer" else kind, "")
                        options.append(
                            f"{spell(write(tags.opening, {Slot.KEY: name, Slot.KIND: word}) + tags.pad)} {value}"
                        )
                return lark.either(options) if options else None

            def unnamed(each: Unnamed) -> str | None:
                def spell(opening: str) -> str:
                    before, _, after = opening.partition(_NAME_HERE)
                    return lark.around(before, key or "", after)

                return (key := grammar.bare_name(each, _TAG_NAME)) and tag(_NAME_HERE, each.value, spell)

            members = grammar.members(
                nodes, lambda name, schemas: tag(tags.escape(name), schemas, lark.literal), unnamed, closed=True
            )
            return members and lark.members(members, "", lark.literal(tags.end))

        return self._each_object(JsonGrammar, arguments)

    def _each_object(self, notation: type[JsonGrammar], spell: Callable[[JsonGrammar, Nodes], str | None]) -> str:
        def written(root: Schema) -> str:
            grammar = notation(self._lark, root)
            names: Schema = {"properties": {name: {} for name in grammar.mentioned(root)}}
            shapes = (
                (*nodes, names) if any("properties" in node for node in nodes) else nodes
                for _, nodes in grammar.alternatives([root])
            )
            if options := [each for nodes in shapes if (each := spell(grammar, nodes))]:
                return self._lark.either(options)
            raise ValueError("no arguments can satisfy it")

        try:
            with self._lark.undone_on_error():
                return written(enforced_schema(self._tool))
        except UNUSABLE as error:
            if self._tool.strict:
                raise refusal(self._tool, error) from None
            return written({"type": "object"})


class _GemmaGrammar(JsonGrammar):
    """JSON with bare names, and with strings unescaped between special quotes."""

    def key(self, name: str) -> str:
        return quoted(name)

    def free_key(self, each: Unnamed) -> str | None:
        return self.bare_name(each, _GEMMA_NAME)

    def typed(self, kind: str, nodes: Nodes) -> str | None:
        if kind != "string":
            return super().typed(kind, nodes)
        text = _bare_string(self._lark, self, nodes, GEMMA_QUOTE)
        return text and f"{self._lark.literal(GEMMA_QUOTE)} {text}"


def _bare_string(lark: Lark, grammar: JsonGrammar, nodes: Nodes, closing: str) -> str | None:
    """With what closes it."""
    values: Sequence[Any] | None = choices("string", nodes)
    if values is not None:
        return lark.text_then(" | ".join(map(quoted, values)), closing) if values else None
    text = grammar.text(nodes, escaped=False)
    return text and lark.text_then(f"{text_without([closing.rstrip()])} & {text}", closing)


class _Expression(NamedTuple):
    """Among a pattern's literals, a piece of grammar."""

    text: str


def call_grammar(layout: ReplyFormat, special_ids: Mapping[str, int], params: SamplingParams, *, required: bool) -> str:
    """Unless a call is `required` the reply may be an answer instead, bound by whatever constraint `params` has."""
    lark, form, reasoning = Lark(special_ids), layout.form.written, layout.reasoning
    lead = reasoning.answer if reasoning and layout.start in ("before", "within") else ""
    closer = reasoning.wrappers[1] if reasoning and reasoning.answer and reasoning.wrappers else ""
    channels, answer_end = (reasoning.channels, reasoning.answer_end) if reasoning else (False, "")
    answer = "" if required else _constraint(lark, params)
    calls: list[list[str | _Expression]]
    if answer and form.bare == "{":  # a call starts as a JSON answer does, so the lexer must cut both alike
        calls = [[_Expression(Arguments(lark, tool).json_call(form.arguments_key))] for tool in layout.tools]
    else:
        calls = [list(_pieces(form.call, form, tool, Arguments(lark, tool))) for tool in layout.tools]
    # Every call starts with the same literal, which has to be one terminal with any text before it.
    # A message's header is left whole, since an answer's starts in the same way.
    head = calls[0][0] if isinstance(calls[0][0], str) and form.call[0] is not Slot.NAME and not channels else ""
    rest = lark.either(_join(lark, each[1:] if head else each) for each in calls)
    more = f"({lark.literal(form.separator + head)} {rest})*" if layout.parallel_calls else ""
    opening = closer + write(form.opening, {}) + head
    ending = f"{rest} {more} {lark.literal(write(form.closing, {}))}"
    options = [f"{lark.literal(opening if channels else lead + opening)} {ending}"]
    if not required:
        text = text_without(layout.form.openers)
        if form.bare:
            text += f" & ~(/\\s*/ {quoted(form.bare)} {ANY_TEXT})"
        if not answer and not channels and not opening.startswith(form.bare or "\0"):
            options = [f"{lark.literal(lead)} {lark.text_then(text, opening)} {ending}"]
        end = (lark.literal if params.json_schema is None else lark.after_json)(closer + answer_end)
        if answer_end:
            end = f"({end})?" if answer else f"({end} ({options[0]})?)?"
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
                start = object_start(form, tool.name)
                at = len(f'{{"name":{form.space}"')
                yield from (start[:at], start[at:], _Expression(arguments.json()), "}")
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
