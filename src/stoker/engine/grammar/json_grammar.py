"""The grammar of the JSON that a normalised schema allows.

llguidance's own compiler fixes the order of properties, so a model that writes a later one first loses the earlier. It
also refuses a sixth of jsonschemabench. What a grammar cannot hold is left out here, and checked in the finished reply.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.engine.grammar.json_numbers import constant, number
from stoker.engine.grammar.lark import Lark, Members, quoted
from stoker.engine.grammar.patterns import JSON_CHARACTER, is_regular, literal, translate
from stoker.engine.grammar.schema import BOUNDS, NOTHING, TYPES, Schema, source_of
from stoker.engine.grammar.schema_validator import check_time, matches, validator
from stoker.engine.grammar.string_formats import PATTERNS

Nodes = Sequence[Schema]
"""Schemas that all apply to one value."""

MAX_PROPERTIES = 10_000  # of one object; at this many, a token of a name takes tens of milliseconds
COMPILE_SECONDS = 20  # jsonschemabench's largest schemas take a few

# Unbounded whitespace is always legal, and a weak model can write it for ever.
_SPACE = r"/[\x20\x0A\x0D\x09]{1,32}|\x0A\x20{32,96}/"
_COUNTED_GROUP = re.compile(r"[*+]\)\{\d+,\d\d+\}")
_APPLICATORS = frozenset(("$ref", "$defs", "allOf", "anyOf", "oneOf"))
_OF_OTHERS = frozenset(("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"))
_OF_SCALARS = ("type", "enum", "const", "minLength", "maxLength", "pattern", "format", *BOUNDS)
_MOST_PRODUCTS = 256  # of alternatives, where several lists of them apply to one value
_MOST_STEPS = 500_000
_DEEPEST = 32  # rules below this are written later, so that a long chain of references needs no deep stack
_LONGEST = 2**20  # no reply has more characters or items


class Unnamed(NamedTuple):
    """Properties that the schema does not name. Their names are not `taken`, and match none of `other_patterns`."""

    name: Nodes
    value: Nodes
    taken: Sequence[str]
    other_patterns: Sequence[str] = ()


class JsonGrammar:
    """Methods return expressions, or None where no value is allowed."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._definitions = lark, root.get("$defs", {})
        self._space = lark.rule(lark.terminal(_SPACE) + "?")
        self._comma = f'"," {self._space}'
        self._rules: dict[frozenset[int], str | None] = {}
        self._kept: list[Nodes] = []  # so that no id is used again
        self._recursive: set[str] = set()
        self._postponed: list[tuple[str, Nodes]] = []
        self._depth = self._steps = 0

    def value(self, schemas: Nodes) -> str | None:
        schemas = [each for each in map(self._target, schemas) if each]
        key = frozenset(map(id, schemas))
        if key in self._rules:
            self._recursive.add(self._rules[key] or "")
            return self._rules[key]
        self._kept.append(schemas)
        self._rules[key] = name = self._lark.declare()
        if self._depth == _DEEPEST:
            self._postponed.append((name, schemas))
            return name
        self._rules[key] = body = self._body(schemas)
        if name in self._recursive:
            self._lark.define(name, body or name)
        while self._postponed and not self._depth:
            name, schemas = self._postponed.pop()
            self._lark.define(name, self._body(schemas) or name)
        return body

    def alternatives(self, schemas: Nodes) -> Iterator[tuple[str, Nodes]]:
        """Each type that a value may have, with what then applies to it. `oneOf` is read as `anyOf`."""
        for nodes in self._expand(schemas, frozenset()):
            kinds = set(TYPES)
            for node in nodes:
                named = node.get("type", TYPES)
                named = {named} if isinstance(named, str) else set(named)
                kinds &= set() if node.get("not") == {} else named | ({"integer"} if "number" in named else set())
            if "number" in kinds:
                kinds.discard("integer")
            yield from ((kind, nodes) for kind in TYPES if kind in kinds)

    def mentioned(self, root: Schema) -> list[str]:
        """The names that the schema gives an object's properties, in any of its alternatives and conditions."""
        names: list[str] = []
        waiting, seen = [root], set()
        while waiting:
            if id(node := waiting.pop()) in seen:
                continue
            seen.add(id(node))
            names += (*node.get("properties", ()), *node.get("required", ()))
            for name, needs in node.get("dependentRequired", {}).items():
                names += (name, *needs)
            names += node.get("dependentSchemas", ())
            waiting += node.get("dependentSchemas", {}).values()
            waiting += (each for keyword in ("allOf", "anyOf", "oneOf") for each in node.get(keyword, ()))
            waiting += (node[keyword] for keyword in ("if", "then", "else") if keyword in node)
            waiting += [self._definition(node)] if "$ref" in node else []
        return list(dict.fromkeys(names))

    def typed(self, kind: str, nodes: Nodes) -> str | None:
        if (values := choices(kind, nodes)) is not None:
            return self._constants(values)
        match kind:
            case "object":
                return self.object(nodes)
            case "array":
                return self._array(nodes)
            case "string":
                return self.text(nodes, escaped=True)
            case "number" | "integer":
                return number(self._lark, nodes, whole=kind == "integer")
        return self._constants([None] if kind == "null" else [True, False])

    def object(self, nodes: Nodes, *, closed: bool = False) -> str | None:
        """With `closed`, there are no properties but the named ones unless the schema speaks of others."""

        def named(name: str, schemas: Nodes) -> str | None:
            return (value := self.value(schemas)) and self._pair(self.key(name), value)

        def unnamed(each: Unnamed) -> str | None:
            key, value = self.free_key(each), self.value(each.value)
            return key and value and self._pair(key, value)

        members = self.members(nodes, named, unnamed, closed=closed)
        inner = members and self._lark.members(members, self._comma, '"}"')
        return inner and f'"{{" {self._space} {inner}'

    def record(self, values: Mapping[str, str]) -> str:
        """An object with just these properties, in this order."""
        pairs = f" {self._comma} ".join(self._pair(self.key(name), value) for name, value in values.items())
        return f'"{{" {self._space} {pairs} "}}"'

    def key(self, name: str) -> str:
        return self._lark.terminal(f'/"{literal(name)}"/')

    def free_key(self, each: Unnamed) -> str | None:
        key = self.text(each.name, escaped=True)
        others = [*map(literal, each.taken), *(translate(other, escaped=True) for other in each.other_patterns)]
        return key and (self._lark.terminal(f'{key} & ~/"(?:{"|".join(others)})"/') if others else key)

    def bare_name(self, each: Unnamed, shape: str) -> str | None:
        """For a notation whose names have no quotes, and so must have this `shape`."""
        key = self.text(each.name, escaped=False)
        others = [*map(quoted, each.taken), *(f"/{translate(other, escaped=False)}/" for other in each.other_patterns)]
        return key and self._lark.terminal(f"{shape} & {key}" + (f" & ~({' | '.join(others)})" if others else ""))

    def members(
        self,
        nodes: Nodes,
        named: Callable[[str, Nodes], str | None],
        unnamed: Callable[[Unnamed], str | None],
        *,
        closed: bool = False,
    ) -> Members | None:
        """An object's properties, in the notation that the two functions write."""
        required = dict.fromkeys(name for node in nodes for name in node.get("required", ()))
        rules = [self._target(node["propertyNames"]) for node in nodes if "propertyNames" in node]
        listed = choices("string", rules)
        names = dict.fromkeys(name for node in nodes for name in node.get("properties", ())) | required
        names = names if listed is None else dict.fromkeys(listed)
        if len(names) > MAX_PROPERTIES:
            raise ValueError(f"an object has {len(names)} properties, over the limit of {MAX_PROPERTIES}")
        self._spend(len(names))
        written = {name: each for name in names if (each := named(name, list(_of_property(nodes, name))))}
        if not required.keys() <= written.keys():
            return None
        kinds = [] if listed is not None else _unnamed(nodes, rules, list(names), closed)
        return Members(
            [written[name] for name in required],
            [each for name, each in written.items() if name not in required],
            [each for kind in kinds if (each := unnamed(kind))],
            *_limits(nodes, "Properties"),
            invited=any(node.keys() & _OF_OTHERS for node in nodes),
        )

    def text(self, nodes: Nodes, *, escaped: bool) -> str | None:
        """A terminal for a string: as JSON writes it if `escaped`, and otherwise bare."""
        least, most = _limits(nodes, "Length")
        if most is not None and least > most:
            return None
        patterns = [node["pattern"] for node in nodes if "pattern" in node]
        patterns += [PATTERNS[node["format"]] for node in nodes if node.get("format") in PATTERNS]
        terms = [translate(each, escaped=escaped) for each in patterns]
        if any(map(_COUNTED_GROUP.search, patterns)):
            least, most = 0, None  # two counts at once cost 80 ms a token, which every other request would wait for
        if least or most is not None or not terms:
            terms.append(f"{JSON_CHARACTER if escaped else '(?s:.)'}{{{least},{'' if most is None else most}}}")
        return self._lark.terminal(" & ".join(f'/"{each}"/' if escaped else f"/{each}/" for each in terms))

    def _pair(self, key: str, value: str) -> str:
        return self._lark.rule(f'{key} {self._space} ":" {self._space} {value} {self._space}')

    def _body(self, schemas: Nodes) -> str | None:
        self._depth += 1
        options = [each for kind, nodes in self.alternatives(schemas) if (each := self.typed(kind, nodes))]
        self._depth -= 1
        return self._lark.either(options) if options else None

    def _target(self, schema: Schema) -> Schema:
        return self._definition(schema) if schema.keys() == {"$ref"} else schema

    def _definition(self, schema: Schema) -> Schema:
        found: Schema = self._definitions[schema["$ref"].removeprefix("#/$defs/")]
        return found

    def _expand(self, schemas: Iterable[Schema], within: frozenset[int]) -> list[Nodes]:
        found: list[Nodes] = [()]
        for node in schemas:
            if id(node) in within:
                return []
            path = within | {id(node)}
            factors: list[list[Nodes]] = [[(node,)]] if node.keys() - _APPLICATORS else []
            if "$ref" in node:
                factors.append(self._expand([self._definition(node)], path))
            if "allOf" in node:
                factors.append(self._expand(node["allOf"], path))
            for keyword in ("anyOf", "oneOf"):
                if keyword in node:
                    factors.append([each for option in node[keyword] for each in self._expand([option], path)])
            for factor in factors:
                if min(len(found), len(factor)) <= 1 or len(found) * len(factor) <= _MOST_PRODUCTS:
                    found = [(*left, *right) for left in found for right in factor]
                    self._spend(sum(map(len, found)) + 1)
        return found

    def _spend(self, steps: int) -> None:
        check_time()
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("its alternatives combine in too many ways")

    def _constants(self, values: Sequence[Any]) -> str | None:
        options = [self._structure(each) for each in values if isinstance(each, dict | list)]
        if spelt := [_spelt(each) for each in values if not isinstance(each, dict | list)]:
            options.append(self._lark.terminal(f"/{'|'.join(spelt)}/"))
        return self._lark.either(filter(None, options)) if options else None

    def _structure(self, value: dict[str, Any] | list[Any]) -> str | None:
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            return self._array([{"prefixItems": items, "minItems": len(items), "maxItems": len(items)}])
        properties = {name: {"const": each} for name, each in value.items()}
        return self.object([{"properties": properties, "required": list(value)}], closed=True)

    def _array(self, nodes: Nodes) -> str | None:
        lark, space, comma = self._lark, self._space, self._comma
        least, most = _limits(nodes, "Items")
        count = max((len(node.get("prefixItems", ())) for node in nodes), default=0)
        if not count and any(node.get("uniqueItems") for node in nodes) and (values := self._finite(of_item(nodes, 0))):
            distinct = [f"{self.value([{'const': each}])} {space}" for each in values]
            inner = lark.members(Members(optional=distinct, least=least, most=most), comma, '"]"')
            return inner and f'"[" {space} {inner}'
        items: list[str] = []  # those with a schema of their own, and then one for all the rest
        while len(items) <= count and len(items) != most and (item := self.value(of_item(nodes, len(items)))):
            items.append(f"{comma if items else ''} {item} {space}")
        most = most if len(items) > count else len(items)
        if most is not None and least > most:
            return None
        tail = ""
        if len(items) > count and most != len(items):
            more = lark.rule(f"{comma} {self.value(of_item(nodes, count))} {space}")
            tail = f"{more}{{{max(0, least - len(items))},{'' if most is None else most - len(items)}}}"
        for index in reversed(range(len(items))):
            tail = lark.rule(f"{items[index]} {tail}") + "?" * (index >= least)
        return f'"[" {space} {tail} "]"'

    def _finite(self, schemas: Nodes) -> list[Any] | None:
        found: dict[str, Any] = {}
        for kind, nodes in self.alternatives(schemas):
            if (values := choices(kind, nodes)) is None:
                return None
            found |= {source_of({"": each}): each for each in values}
        return list(found.values())


def choices(kind: str, nodes: Nodes) -> list[Any] | None:
    """The values of this type that an `enum` or `const` allows, or None if there is no such keyword."""
    listing = next((node for node in nodes if "enum" in node or "const" in node), None)
    if listing is None:
        return None
    values = [listing["const"]] if "const" in listing else listing["enum"]
    rules = [{key: node[key] for key in _OF_SCALARS if key in node} for node in nodes]
    return list(filter(validator({"type": kind, "allOf": rules}).is_valid, values)) if values else []


def of_item(nodes: Nodes, index: int) -> Nodes:
    return [
        node["prefixItems"][index] if index < len(node.get("prefixItems", ())) else node.get("items", {})
        for node in nodes
    ]


def _of_property(nodes: Nodes, name: str) -> Iterator[Schema]:
    for node in nodes:
        own = [each for pattern, each in node.get("patternProperties", {}).items() if matches(pattern, name)]
        own += [node["properties"][name]] if name in node.get("properties", ()) else []
        yield from own or [node.get("additionalProperties", {})]
        if node.get("not") == {"required": [name]}:
            yield NOTHING


def _unnamed(nodes: Nodes, rules: Nodes, taken: Sequence[str], closed: bool) -> list[Unnamed]:
    def rest(of: Iterable[Schema]) -> list[Schema]:
        return [node["additionalProperties"] for node in of if "additionalProperties" in node]

    patterns = [each for node in nodes for each in node.get("patternProperties", {}).items()]
    always = rest(node for node in nodes if "patternProperties" not in node)
    found = [Unnamed([*rules, {"pattern": pattern}], [schema, *always], taken) for pattern, schema in patterns]
    left_over = [node["unevaluatedProperties"] for node in nodes if "unevaluatedProperties" in node]
    all_seen = len(left_over) == 1 and not any("if" in node or "dependentSchemas" in node for node in nodes)
    others = rest(nodes) or left_over * all_seen
    if others or not (closed and any("properties" in node for node in nodes)):
        found.append(Unnamed(rules, others, taken, [pattern for pattern, _ in patterns if is_regular(pattern)]))
    return found


def _limits(nodes: Nodes, of: str) -> tuple[int, int | None]:
    least = max((node.get(f"min{of}", 0) for node in nodes), default=0)
    most = min((node.get(f"max{of}", _LONGEST) for node in nodes), default=_LONGEST)
    return min(least, _LONGEST), most if most < _LONGEST else None


def _spelt(value: str | float | None) -> str:
    if isinstance(value, str):
        return f'"{literal(value)}"'
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else constant(value)


def json_value(lark: Lark, schema: Schema) -> str:
    """For a normalised schema. Raises ValueError if it is malformed or allows nothing."""
    validator(schema)
    if value := JsonGrammar(lark, schema).value([schema]):
        return value
    raise ValueError("no text can satisfy it")
