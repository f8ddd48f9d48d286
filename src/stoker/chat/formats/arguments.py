"""The grammar of one tool's arguments, in each notation."""

from collections.abc import Iterator

from stoker.chat.conversation import Tool
from stoker.chat.formats.lark import Lark, quoted, regex, text_without
from stoker.chat.formats.pattern import GEMMA_QUOTE, Slot, Tags
from stoker.chat.formats.tool_schema import ANNOTATIONS, alternatives, enforced_schema, json_expression, refusal
from stoker.chat.formats.writing import write
from stoker.chat.schema import Schema, as_list, properties_of

_STRING = ANNOTATIONS | {"type", "enum", "minLength", "maxLength", "pattern"}
_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_ARRAY = ANNOTATIONS | {"type", "items"}
_ANY = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_GEMMA_DEPTH = 4


class Arguments:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool, self._root = lark, tool, enforced_schema(tool)

    def json(self) -> str:
        return self._lark.rule(json_expression(self._root))

    def json_call(self, key: str) -> str:
        """One object that holds the tool's name, and its arguments under `key`."""
        properties = {"name": {"const": self._tool.name}, key: self._root}
        return self._json(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )

    def tags(self, tags: Tags) -> str:
        lark, closing = self._lark, tags.pad + tags.closing

        def tag(key: str, schema: Schema) -> str:
            kind = "number" if schema.get("type") == "integer" else schema.get("type", "object")
            opening = write(tags.opening, {Slot.KEY: tags.escape(key), Slot.KIND: tags.kinds.get(kind, "")}) + tags.pad
            if kind != "string":
                return f"{lark.literal(opening)} {self._json(schema)} {lark.literal(closing)}"
            self._refuse_others(schema, _STRING, "this model writes strings bare")
            return f"{lark.literal(opening)} {self._string(schema, closing)}"

        members = [
            (lark.either(tag(key, each) for each in self._alternatives(schema)), required)
            for key, schema, required in self._own_properties()
        ]
        return f"{lark.members(members, '')} {lark.literal(tags.end)}"

    def python(self) -> str:
        """The parser takes JSON's spelling of a value as well as Python's."""
        members = [
            (f"{quoted(key + '=')} {self._lark.either(map(self._json, self._alternatives(schema)))}", required)
            for key, schema, required in self._own_properties()
        ]
        return f'"(" {self._lark.members(members, ", ")} ")"'

    def gemma(self, schema: Schema | None = None, depth: int = 0) -> str:
        """What the notation's grammar cannot express is written as JSON, which the parser takes too."""
        lark, schema = self._lark, self._root if schema is None else schema
        kind, keywords = schema.get("type"), schema.keys()

        def value(inner: object) -> str:
            return lark.either(self.gemma(each, depth + 1) for each in self._alternatives(inner))

        if kind == "string" and keywords <= _STRING:
            return f"{lark.literal(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        if kind == "object" and "properties" in schema and keywords <= _OBJECT and depth < _GEMMA_DEPTH:
            properties = sorted(_properties(schema), key=lambda each: each[0].lower())  # as the template shows them
            members = [(f"{quoted(key + ':')} {value(inner)}", required) for key, inner, required in properties]
            return f'"{{" {lark.members(members, ",")} "}}"'
        if kind == "array" and "items" in schema and keywords <= _ARRAY and depth < _GEMMA_DEPTH:
            item = value(schema["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(schema)

    def _own_properties(self) -> Iterator[tuple[str, object, bool]]:
        self._refuse_others(self._root, _OBJECT, "this model writes each argument apart")
        return _properties(self._root)

    def _alternatives(self, schema: object) -> list[Schema]:
        found = list(alternatives(schema, self._root))
        return [*_ANY] if not found or any(each.keys() <= ANNOTATIONS for each in found) else found

    def _json(self, schema: Schema) -> str:
        return self._lark.rule(json_expression(schema, self._root))

    def _string(self, schema: Schema, closing: str) -> str:
        if "enum" in schema:
            return self._lark.text_then(" | ".join(map(quoted, schema["enum"])), closing)
        terms = [text_without([closing.rstrip()])]
        if "minLength" in schema or "maxLength" in schema:
            terms.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):
            before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            terms.append(regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
        return self._lark.text_then(" & ".join(terms), closing)

    def _refuse_others(self, schema: Schema, keywords: frozenset[str], why: str) -> None:
        if self._tool.strict and (others := sorted(schema.keys() - keywords)):
            raise refusal(self._tool, others[0], why)


def _properties(schema: Schema) -> Iterator[tuple[str, object, bool]]:
    required = [key for key in as_list(schema.get("required")) if isinstance(key, str)]
    properties = properties_of(schema)
    return ((key, properties.get(key), key in required) for key in dict.fromkeys([*properties, *required]))
