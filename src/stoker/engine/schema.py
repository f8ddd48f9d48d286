"""Closes the gaps through which llguidance would finish JSON that does not satisfy its schema."""

import math
from collections.abc import Mapping
from typing import Any

_EXACT = 2**53 - 1  # llguidance reads every number as a double
_NUDGE = 1e-9
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))


def enforceable(schema: Any) -> Any:
    """A schema that allows no more than this one does. ValueError names a keyword that cannot be kept to."""
    if isinstance(schema, list | tuple):
        return [enforceable(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = {keyword: _within(keyword, value) for keyword, value in schema.items()}
    if "x-guidance" in node:
        raise ValueError("x-guidance is not accepted, since it can allow output that does not validate")
    for keyword in ("const", "enum"):
        if _is_inexact(node.get(keyword)):
            raise ValueError(f"{keyword} has a whole number beyond 2^53")
    _check_property_count(node)
    for inclusive, exclusive, inwards in _BOUNDS:
        _tighten(node, inclusive, exclusive, inwards)
    return node


def _within(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, Mapping):
        return {name: enforceable(each) for name, each in value.items()}
    return value if keyword in _DATA else enforceable(value)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_inexact, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _check_property_count(node: dict[str, Any]) -> None:
    least, required = node.get("minProperties"), node.get("required")
    named = len(required) if isinstance(required, list) else 0
    free_names = node.get("additionalProperties") is not False or node.get("patternProperties")
    if isinstance(least, int | float) and least > named + 1 and free_names:
        raise ValueError("minProperties needs more than one name that is not `required`, and a name could be repeated")


def _tighten(node: dict[str, Any], inclusive: str, exclusive: str, inwards: int) -> None:
    if node.get(exclusive) is True and inclusive in node:  # draft 4
        node[exclusive] = node.pop(inclusive)
    for keyword in (inclusive, exclusive):
        if type(node.get(keyword)) not in (int, float):
            continue
        if node[keyword] * inwards > _EXACT:
            raise ValueError(f"{keyword} allows only numbers beyond 2^53")
        if abs(node[keyword]) > _EXACT:
            node[keyword] = -inwards * _EXACT
        elif keyword == exclusive and node[keyword] % 1 == 0 and node.get("type") != "integer":
            # A whole bound would itself be allowed if the other bound were less than 1 away.
            node[keyword] += inwards * max(_NUDGE, math.ulp(node[keyword]))
