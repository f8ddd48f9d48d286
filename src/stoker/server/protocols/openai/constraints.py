"""Structured output, under the names that OpenAI, vLLM, SGLang and llama.cpp give it."""

from typing import Any, Literal, NamedTuple

import msgspec

from stoker.errors import RequestError
from stoker.server.http.bodies import Json, parse_object
from stoker.server.http.known import Fields

_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    """`name` is the field of `SamplingParams`, and `sent_as` the request's."""

    name: str
    sent_as: str
    value: Any


class _NamedSchema(msgspec.Struct):
    schema: Json | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None  # llama.cpp's place for it

    def asked_schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema is None and self.schema is None:
            raise RequestError("response_format.json_schema is required", "response_format.json_schema")
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            field = "response_format.json_schema.schema"
            raise RequestError(f"{field} is required, and must hold the schema", field)
        return None if self.type == "text" else _ANY_OBJECT if schema is None else schema


RESPONSE_FORMAT = Fields(_ResponseFormat, json_schema=Fields(_NamedSchema, harmless="name description strict"))


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class ConstraintFields(msgspec.Struct, kw_only=True):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = msgspec.field(default_factory=_StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def constraints(self) -> list[Constraint]:
        """At most one."""
        nested = self.structured_outputs
        fields = [
            ("json_schema", "response_format", self.response_format and self.response_format.asked_schema()),
            ("json_schema", "structured_outputs.json", nested.json),
            ("json_schema", "structured_outputs.json_object", _ANY_OBJECT if nested.json_object else None),
            ("json_schema", "guided_json", self.guided_json),
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "structured_outputs.regex", nested.regex),
            ("regex", "guided_regex", self.guided_regex),
            ("regex", "regex", self.regex),
            ("choices", "structured_outputs.choice", nested.choice),
            ("choices", "guided_choice", self.guided_choice),
            ("choices", "choices", self.choices),
            ("grammar", "structured_outputs.grammar", nested.grammar),
            ("grammar", "guided_grammar", self.guided_grammar),
            ("grammar", "grammar", self.grammar),
            ("grammar", "ebnf", self.ebnf),
        ]
        given = [Constraint(*each) for each in fields if each[2] not in (None, "")]
        if len(given) > 1:
            raise RequestError(f"{given[0].sent_as} and {given[1].sent_as} cannot be used together", given[1].sent_as)
        return [_with_schema_read(each) for each in given]


def _with_schema_read(constraint: Constraint) -> Constraint:
    if constraint.name != "json_schema" or not isinstance(constraint.value, str):
        return constraint
    try:
        return constraint._replace(value=parse_object(constraint.value.encode(), constraint.sent_as))
    except RequestError as error:
        raise RequestError(str(error), constraint.sent_as) from None
