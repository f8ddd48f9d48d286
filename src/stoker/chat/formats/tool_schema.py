"""How much of a tool's schema binds its calls."""

from stoker.chat.conversation import Tool
from stoker.engine.grammar.schema import Schema, normalise
from stoker.engine.grammar.schema_validator import validator
from stoker.errors import RequestError

_NESTED = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "anyOf", "oneOf", "allOf")
_NAMING = ("if", "then", "else", "dependentSchemas", "dependentRequired")  # for the arguments that only they mention
_SHAPE = frozenset(("type", "required", "enum", "const", "$ref", *_NESTED, *_NAMING))

UNUSABLE = (TypeError, ValueError, RecursionError)


def enforced_schema(tool: Tool) -> Schema:
    """Normalised. All of a strict tool's schema, and only the shape of any other. Raises one of `UNUSABLE`."""
    schema = normalise(tool.parameters) if tool.strict else normalise(tool.parameters, _SHAPE)
    schema["type"] = "object"
    validator(schema)
    return schema


def refusal(tool: Tool, error: Exception) -> RequestError:
    return RequestError(
        f"tools: the schema of the strict tool {tool.name!r:.80} cannot be used: {error!s:.500}", "tools"
    )
