"""Validation against a normalised schema, in bounded time.

A pattern may backtrack, and references may fan out exponentially. The library cannot be interrupted, so it is made to
ask at each of those whether it may go on.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from stoker.engine.grammar.schema import Schema, refuse_reference, source_of

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator

_MOST_BACKTRACKS = 200_000  # about 10 ms
_PATTERN_BYTES = 2**23  # compiled
_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Of this thread's processor time. Past it, results mean nothing, and the block ends in TimeoutError."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        try:
            check_time()
        finally:
            _deadline.reset(token)


def check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError("its patterns or references take too long to work through")


def matches(pattern: str, text: str) -> bool:
    check_time()
    return _compiled(pattern).is_valid(text)


def validator(schema: Schema) -> "Draft202012Validator":
    """ValueError says what is malformed in the schema."""
    guarded = {name: {"if": {"inTime": True}, "then": each} for name, each in schema.get("$defs", {}).items()}
    source = source_of(schema | {"$defs": guarded})
    # The library matches these itself, so they share what one pattern may use.
    shares = max(1, _name_patterns(schema)) if '"patternProperties"' in source else 1
    keywords = {"pattern": _Pattern, "inTime": _InTime}
    return _build(json.loads(source), shares, keywords=keywords, validate_formats=True)


def problem(check: "Draft202012Validator", value: object) -> str:
    """Where and how the value breaks the schema, or an empty string."""
    from jsonschema_rs import ValidationError

    try:
        check.validate(value)
    except ValidationError as error:
        where = "".join(f"/{step}" for step in error.instance_path)
        return f"{f'at {where:.200}, ' if where else ''}{error.message:.500}"
    return ""


class _InTime:
    def __init__(self, parent: Schema, value: Any, path: object) -> None:
        self._value = value

    def validate(self, instance: object) -> None:
        check_time()


class _Pattern(_InTime):
    def __init__(self, parent: Schema, value: Any, path: object) -> None:
        super().__init__(parent, value, path)
        matches(value, "")

    def validate(self, instance: object) -> None:
        if isinstance(instance, str) and not matches(self._value, instance):
            raise ValueError(f"{instance!r:.200} does not match {self._value!r:.200}")


@lru_cache(64)
def _compiled(pattern: str) -> "Draft202012Validator":
    return _build({"pattern": pattern}, 1)


def _name_patterns(node: object) -> int:
    if not isinstance(node, dict):
        return sum(map(_name_patterns, node)) if isinstance(node, list) else 0
    own = node.get("patternProperties")
    return (len(own) if isinstance(own, dict) else 0) + sum(map(_name_patterns, node.values()))


def _build(schema: Schema, shares: int, **options: Any) -> "Draft202012Validator":
    from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError

    size = min(_PATTERN_BYTES, 8 * _PATTERN_BYTES // shares)
    limits = FancyRegexOptions(backtrack_limit=_MOST_BACKTRACKS // shares, size_limit=size)
    try:
        return Draft202012Validator(schema, pattern_options=limits, retriever=refuse_reference, **options)
    except ValidationError as error:
        where = next((each for each in reversed(error.instance_path) if isinstance(each, str)), "it")
        raise ValueError(error.__cause__ or f"{where} is malformed: {error.message}") from None
