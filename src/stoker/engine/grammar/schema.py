"""A client's JSON Schema, of any draft, as draft 2020-12 with only its assertions."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

from stoker.engine.grammar.string_formats import REDEFINED

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
NOTHING: Schema = {"enum": []}

_LEFT_OVER = ("additionalProperties", "unevaluatedItems", "unevaluatedProperties")
_ONE = ("items", "contains", "propertyNames", "not", "if", "then", "else", *_LEFT_OVER)
_LISTED = ("prefixItems", "allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = tuple(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))
_PLAIN = ("type", "enum", "const", "required", "dependentRequired", "uniqueItems", "pattern", "format")
_ASSERTIONS = frozenset(("$ref", *_ONE, *_LISTED, *_NAMED, *_COUNTS, *_PLAIN, *BOUNDS))
_ROOT = "https://schema.invalid/root"  # a base for relative references; nothing is ever fetched
_MOST_TARGETS = 10_000  # the validator's time grows with the square of a chain of references
_POSIX = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7F",
    "[:blank:]": r"\t\x20",
    "[:cntrl:]": r"\x7F\x00-\x1F",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": r"\x20-~",
    "[:punct:]": r"!-/:-@\[-`\x7B-~",
    "[:space:]": r"\x20\t-\r",
    "[:upper:]": "A-Z",
    "[:word:]": "_0-9A-Za-z",
    "[:xdigit:]": "0-9A-Fa-f",
}
_POSIX_CLASS = "|".join(map(re.escape, _POSIX))
_CLASS = rf"\[(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]?"
_PATTERN_PART = re.compile(rf"\\[pPux]\{{\w[\w=]*+\}}|\\.|\{{[\d,]++\}}|({_CLASS})|([{{}}])", re.DOTALL)
_CLASS_PART = re.compile(rf"(-)?(\\[dswDSW]|(?!^)(?:{_POSIX_CLASS}))(-)?|\\.", re.DOTALL)


def normalise(schema: Mapping[str, Any], keywords: Collection[str] = _ASSERTIONS) -> Schema:
    """Every subschema becomes a dict, and every `$ref` points into the root's `$defs`. Raises ValueError."""
    return _Normaliser(schema, keywords).run()


def source_of(schema: Mapping[str, Any]) -> str:
    return json.dumps(schema, default=dict, allow_nan=False, ensure_ascii=False)


def refuse_reference(uri: str) -> NoReturn:
    raise ValueError(f"$ref {uri!r:.120} points at nothing within the schema, and no other is fetched")


class _Normaliser:
    def __init__(self, root: Mapping[str, Any], keywords: Collection[str]) -> None:
        self._root, self._keywords = root, keywords
        self._ref_stands_alone = bool(re.search("draft-0[3-7]", str(root.get("$schema"))))
        self._by_uri: dict[str, object] = {_ROOT: root}
        self._bases: dict[int, str] = {}
        self._numbers: dict[int, int] = {}
        self._targets: list[object] = []

    def run(self) -> Schema:
        self._index(self._root, _ROOT)
        root = self._schema(self._root)
        definitions = {str(number): self._schema(each) for number, each in enumerate(self._targets)}  # which grows
        return root | {"$defs": definitions} if definitions else root

    def _index(self, node: object, base: str) -> None:
        if isinstance(node, Mapping):
            if isinstance(name := node.get("$id", node.get("id")), str):
                uri, fragment = urldefrag(base + name if name.startswith("#") else urljoin(base, name))
                self._by_uri.setdefault(f"{uri}#{fragment}" if fragment else uri, node)
                base = base if fragment else uri
            if isinstance(anchor := node.get("$anchor", node.get("$dynamicAnchor")), str):
                self._by_uri.setdefault(f"{base}#{anchor}", node)
            self._bases[id(node)] = base
        for each in node.values() if isinstance(node, Mapping) else node if isinstance(node, list | tuple) else ():
            self._index(each, base)

    def _schema(self, given: object) -> Schema:
        if given is None or isinstance(given, bool):
            return dict(NOTHING) if given is False else {}
        if not isinstance(given, Mapping):
            raise ValueError(f"a schema must be an object or a boolean, not {given!r:.40}")
        if "x-guidance" in given:
            raise ValueError("x-guidance is not accepted, since it can allow output that does not validate")
        node = _modern(given)
        if "$ref" in node and self._ref_stands_alone:
            node = {"$ref": node["$ref"]}
        result: Schema = {}
        for keyword, value in node.items():
            if keyword not in self._keywords:
                continue
            if keyword == "$ref":
                value = f"#/$defs/{self._number(value, self._bases[id(given)])}"
            elif keyword in _ONE:
                value = self._schema(value)
            elif keyword in _LISTED and isinstance(value, list | tuple):
                value = [self._schema(each) for each in value]
            elif keyword in _NAMED and isinstance(value, Mapping):
                spell = _strict_pattern if keyword == "patternProperties" else str
                value = {spell(name): self._schema(each) for name, each in value.items()}
            elif keyword == "pattern" and isinstance(value, str):
                value = _strict_pattern(value)
            elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
                value = int(value)
            result[keyword] = value
        if isinstance(name := result.get("format"), str) and name in REDEFINED:
            del result["format"]
            result.setdefault("pattern", REDEFINED[name])
        if node.get("nullable") is True and "$schema" not in self._root:  # OpenAPI's, which names no draft
            return {"anyOf": [result, {"type": "null"}]}
        return result

    def _number(self, reference: object, base: str) -> int:
        # Generators of schemas give every part an `id`, and still mean their references from the root.
        node = next((each for at in (base, _ROOT) if (each := self._find(str(reference), at)) is not None), None)
        if node is None:
            refuse_reference(str(reference))
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self._targets)
            self._targets.append(node)
        if len(self._targets) > _MOST_TARGETS:
            raise ValueError(f"it refers to more than {_MOST_TARGETS} definitions")
        return self._numbers[id(node)]

    def _find(self, reference: str, base: str) -> object:
        uri, fragment = urldefrag(reference)
        uri, fragment = urljoin(base, uri) if uri else base, unquote(fragment)
        node: Any = self._by_uri.get(uri) if fragment[:1] in ("", "/") else None
        for step in fragment.split("/")[1:]:
            if isinstance(node, list | tuple):
                node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
        return self._by_uri.get(f"{uri}#{fragment}") if node is None else node


def _strict_pattern(pattern: str) -> str:
    """Respells what JavaScript takes literally without its `u` flag: a lone brace, `\\é`, and the dash of `[\\w-.]`.

    Also Rust's `[[:alpha:]]`, which pydantic's patterns may have.
    """

    def plain(escape: str) -> str:
        return escape if escape.isascii() else escape.removeprefix("\\")

    def in_class(part: re.Match[str]) -> str:
        return part[0].replace("-", r"\-").replace(part[2], _POSIX.get(part[2], part[2])) if part[2] else plain(part[0])

    def escaped(part: re.Match[str]) -> str:
        return _CLASS_PART.sub(in_class, part[1]) if part[1] else "\\" * bool(part[2]) + plain(part[0])

    return _PATTERN_PART.sub(escaped, pattern)


def _modern(given: Mapping[str, Any]) -> Schema:
    """One level in the newest draft's words, without the blanks that typed clients write for unset keywords."""
    node = {key: value for key, value in given.items() if value is not None or key == "const"}
    for keyword in ("$dynamicRef", "$recursiveRef"):  # the same as `$ref` until another document extends this one
        if keyword in node:
            node.setdefault("$ref", node[keyword])
    if isinstance(node.get("items"), list | tuple):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
    for inclusive, exclusive in (BOUNDS[:2], BOUNDS[2:4]):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(node.get("dependencies"), Mapping):
        for name, needs in node["dependencies"].items():
            keyword = "dependentRequired" if isinstance(needs, list | tuple | str) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: [needs] if isinstance(needs, str) else needs}
    for keyword in ("type", "required"):
        if isinstance(node.get(keyword), list | tuple):
            node[keyword] = list(dict.fromkeys(node[keyword]))
    if isinstance(node.get("required"), bool):  # draft 3's, which later drafts ignore
        del node["required"]
    for keyword in ("type", "format", "$ref", *_LISTED, *_NAMED):
        if node.get(keyword) in ("", []) or (keyword, node.get(keyword)) == ("type", "any"):
            del node[keyword]
    for name in node["type"] if isinstance(node.get("type"), list) else [node.get("type", "null")]:
        if name not in TYPES:
            raise ValueError(f"Invalid type: {name!s:.40}")
    return node
