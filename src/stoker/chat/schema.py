"""What a JSON Schema says of a value's type. The schema is a client's, and may be malformed anywhere."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def follow(reference: object, root: Schema) -> object:
    """What a `$ref` points at within `root`, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: object = root
    for name in reference.split("/")[1:]:
        node = node.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """The schema, and each that it refers to or combines, once."""
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if isinstance(node, Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.append(follow(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf", "then", "else"):
                pending += reversed(as_list(node.get(keyword)))
            pending += _values(node.get("dependentSchemas")) + _values(node.get("dependencies"))


def types_of(schema: object, root: Schema) -> set[str]:
    """Empty if the schema does not say. An integer counts as a number."""
    found: set[str] = set()
    for node in branches(schema, root):
        found |= {"number" if name == "integer" else name for name in as_list(node.get("type")) if type(name) is str}
        found |= {type_of(value) for value in ([node["const"]] if "const" in node else as_list(node.get("enum")))}
    return found


def properties_of(root: Schema) -> dict[str, object]:
    found: dict[str, object] = {}
    for node in branches(root, root):
        if isinstance(properties := node.get("properties"), Mapping):
            found |= {key: {"anyOf": [found[key], each]} if key in found else each for key, each in properties.items()}
    return found


def other_properties(root: Schema) -> Schema:
    """What a property that has no schema of its own may be."""
    options: list[object] = []
    for node in branches(root, root):
        options += node.get("additionalProperties"), *_values(node.get("patternProperties"))
    return {"anyOf": options}


def _values(table: object) -> list[object]:
    return list(table.values()) if isinstance(table, Mapping) else []


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
