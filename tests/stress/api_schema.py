"""An OpenAPI description for the fuzzer: the server's own request types, with shapes for what they leave open."""

import msgspec

from stoker.server.protocols import tokens
from stoker.server.protocols.anthropic.request import MessagesRequest
from stoker.server.protocols.ollama import chat as ollama_chat
from stoker.server.protocols.ollama import embed, generate
from stoker.server.protocols.openai import chat, completions, embeddings, scoring
from stoker.server.protocols.responses.request import ResponsesRequest
from tests.stress.rig import ADAPTER, BASE

TEXT, ANY = {"type": "string", "maxLength": 12}, {}


def one_of(*values):
    return {"enum": list(values)}


def either(*schemas):
    return {"anyOf": list(schemas)}


def array(items, least=1):
    return {"type": "array", "items": items, "minItems": least, "maxItems": 3}


def record(required, /, **optional):
    fields = {"properties": required | optional, "required": list(required)}
    return {"type": "object", "additionalProperties": False} | fields


KINDS = "text", "input_text", "image", "image_url", "tool_use", "tool_result", "thinking", "document"
PART = record({"type": one_of(*KINDS), "text": TEXT}, id=TEXT, name=TEXT, tool_use_id=TEXT, source=ANY, image_url=ANY)
CALL = record({"function": record({"name": TEXT}, arguments=ANY)}, id=TEXT)
MESSAGE = record(
    {"role": one_of("user", "assistant", "system", "tool"), "content": either(TEXT, array(PART))},
    tool_calls=array(CALL),
    tool_call_id=TEXT,
)
KEYWORDS = "items", "properties", "required", "enum", "const", "anyOf", "$ref", "$defs", "pattern", "default"
SCHEMA = record({"type": one_of("object", "array", "string", "integer")}, **dict.fromkeys(KEYWORDS, ANY))
PARAMETERS = record({"type": one_of("object")}, properties=record({"a": SCHEMA}), required=ANY)
FUNCTION = record({"name": TEXT}, parameters=PARAMETERS, input_schema=PARAMETERS, strict=ANY, type=one_of("function"))
QUESTION = record(
    {"type": one_of("noul", "choice", "score"), "instructions": ANY},
    criteria=either(array(ANY), record({"true": ANY, "false": ANY})),
)
DECISION = record(
    {"state": ANY, "questions": record({"a": QUESTION}, b=QUESTION)},
    orders={"type": "integer"},
    thinking=one_of("never", "always", "auto"),
    thinking_budget=one_of(0, 1, 4),
    thinking_votes=one_of(0, 1, 2),
    thinking_threshold=ANY,
    seed={"type": "integer"},
)
SHAPES = {
    "model": one_of(BASE, ADAPTER),
    "messages": array(MESSAGE),
    "input": either(TEXT, array(TEXT), array(MESSAGE), array({"type": "integer"})),
    "tools": array(either(FUNCTION, record({"function": FUNCTION}))),
    "tool_choice": either(one_of("auto", "none", "required"), ANY),
    "json_schema": SCHEMA,
    "options": record({}, **dict.fromkeys(("num_predict", "num_ctx", "seed", "stop", "top_k", "temperature"), ANY)),
    "cache_salt": ANY,
}
TYPES = {
    "/v1/chat/completions": (chat._ChatRequest, chat._ConversationFields),
    "/v1/completions": (completions._CompletionRequest,),
    "/v1/embeddings": (embeddings._EmbeddingRequest,),
    "/v1/classify": (scoring._ClassifyRequest,),
    "/v1/responses": (ResponsesRequest,),
    "/v1/messages": (MessagesRequest,),
    "/v1/messages/count_tokens": (MessagesRequest,),
    "/api/chat": (ollama_chat._ChatRequest,),
    "/api/generate": (generate._GenerateRequest,),
    "/api/embed": (embed._EmbedRequest,),
    "/tokenize": (tokens._TokenizeRequest, chat._ConversationFields),
    "/detokenize": (tokens._DetokenizeRequest,),
}


def _inlined(schema, definitions):
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {name: _inlined(value, definitions) for name, value in schema.items() if name != "default"}


def _body(types):
    """Only a few fields at a time, or nearly every body would be refused at its first."""
    fields = {"model": ANY, "cache_salt": ANY}
    for whole in map(msgspec.json.schema, types):
        fields |= _inlined(whole, whole["$defs"])["properties"]
    fields = {name: SHAPES.get(name, schema) for name, schema in fields.items()}
    required = {name: fields.pop(name) for name in ("model", "messages", "prompt", "input", "tokens") if name in fields}
    return record(required, **fields) | {"maxProperties": len(required) + 3}


def openapi():
    bodies = {path: _body(types) for path, types in TYPES.items()}
    bodies["/v1/systemone"] = DECISION
    bodies["/v1/systemone/permute"] = record({"request": DECISION, "question": one_of("a")}, n_perm=ANY, seed=ANY)
    for path in ("/api/show", "/v1/cache/flush", "/v1/models/load"):
        bodies[path] = record({}, model=either(SHAPES["model"], ANY), name=ANY)
    paths = {
        path: {
            "post": {
                "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
                "responses": {"default": {"description": "Anything but a 5xx"}},
            }
        }
        for path, schema in bodies.items()
    }
    return {"openapi": "3.1.0", "info": {"title": "stoker", "version": "1"}, "paths": paths}
