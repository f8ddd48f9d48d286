"""A tool's schema, in a form that a grammar can hold."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stoker.chat.conversation import Tool
from stoker.chat.schema import Schema, as_list, follow, type_of
from stoker.engine.grammar import JSON_OPTIONS, explain
from stoker.engine.schema import enforceable
from stoker.errors import RequestError

ANNOTATIONS = frozenset(("title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"))

_NAMED = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SHAPE = frozenset(("type", "required", "enum", "const", "$ref", *_NAMED, *_NESTED))
_DEEPEST = 8


def enforced_schema(tool: Tool) -> Schema:
    """All of a strict tool's schema. Of any other, only the shape: its bounds and patterns may not compile."""
    schema = {**tool.parameters, "type": "object"}
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    if not tool.strict:
        shape = _keep(schema, _SHAPE.__contains__, one_of="anyOf")
        return {"type": "object"} if problem_with(shape) else shape
    if problem := problem_with(schema):
        keywords: dict[str, None] = {}
        _keep(schema, lambda keyword: not keywords.setdefault(keyword))
        suspects = sorted(keywords, key=_SHAPE.__contains__)
        culprit = next((each for each in suspects if not problem_with(_keep(schema, each.__ne__))), None)
        raise refusal(tool, culprit, problem)
    return schema


def refusal(tool: Tool, keyword: str | None, problem: str) -> RequestError:
    what = f"the keyword {keyword!r:.80}" if keyword else "the schema"
    return RequestError(f"tools: {what} of the strict tool {tool.name!r:.80} cannot be enforced: {problem}", "tools")


def problem_with(schema: Schema) -> str:
    from llguidance import LLMatcher

    try:
        return explain(LLMatcher.validate_grammar(f"start: {json_expression(schema)}"))
    except (TypeError, ValueError, RecursionError) as error:
        return str(error)


def json_expression(schema: Schema, root: Schema | None = None) -> str:
    """`root` is the schema that this one is a part of, and that its references point into."""
    if root is not None and '"$ref"' in json.dumps(schema, default=dict):
        moved = json.dumps({**schema, "$defs": {"root": root}}, default=dict)
        schema = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return "%json " + json.dumps({**enforceable(schema), "x-guidance": JSON_OPTIONS}, default=dict, allow_nan=False)


def alternatives(schema: object, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Schemas of one type each, or of none if the schema gives none, that together allow what it allows."""
    node = dict(schema) if isinstance(schema, Mapping) else {}
    options: list[Any]
    if depth > _DEEPEST:
        options = []
    elif "$ref" in node:
        options = [follow(node.pop("$ref"), root)]
    elif len(as_list(node.get("allOf"))) == 1:
        options = as_list(node.pop("allOf"))
    elif isinstance(node.get("type"), list):
        options = [{"type": each} for each in node.pop("type")]
    else:
        options = as_list(node.pop("anyOf", None) or node.pop("oneOf", None))
    for option in options:
        yield from alternatives(node | (dict(option) if isinstance(option, Mapping) else {}), root, depth + 1)
    if not options and ("enum" in node or "const" in node):
        values = [node["const"]] if "const" in node else as_list(node["enum"])
        for kind in dict.fromkeys(map(type_of, values)):
            if node.get("type", kind) in (kind, "integer" if kind == "number" else kind):
                yield {"type": kind, "enum": [each for each in values if type_of(each) == kind]}
    elif not options:
        yield node


def _keep(schema: Any, wanted: Callable[[str], bool], one_of: str = "oneOf") -> Any:
    if isinstance(schema, list):
        return [_keep(each, wanted, one_of) for each in schema]
    if not isinstance(schema, Mapping):
        return schema

    def inner(keyword: str, value: Any) -> Any:
        if keyword in _NAMED and isinstance(value, Mapping):
            return {name: _keep(each, wanted, one_of) for name, each in value.items()}
        return _keep(value, wanted, one_of) if keyword in _NESTED else value

    return {one_of if key == "oneOf" else key: inner(key, value) for key, value in schema.items() if wanted(key)}
