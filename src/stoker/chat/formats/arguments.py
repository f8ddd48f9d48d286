"""The grammar of one tool's arguments, in each notation."""

from collections.abc import Callable, Sequence
from typing import Any

from stoker.chat.conversation import Tool
from stoker.chat.formats.pattern import GEMMA_QUOTE, Slot, Tags
from stoker.chat.formats.tool_schema import UNUSABLE, enforced_schema, refusal
from stoker.chat.formats.writing import write
from stoker.engine.grammar.json_grammar import JsonGrammar, Nodes, Unnamed, choices
from stoker.engine.grammar.lark import Lark, quoted, text_without
from stoker.engine.grammar.schema import Schema

_WORD = r"/[A-Za-z_][A-Za-z0-9_]*/"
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
            if options := [each for _, nodes in grammar.alternatives([root]) if (each := spell(grammar, nodes))]:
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
        return self.bare_name(each, _WORD)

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
