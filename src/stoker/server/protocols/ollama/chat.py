"""`/api/chat`."""

from typing import Any

import msgspec

from stoker.chat.reading import read_conversation
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, convert, wire_names
from stoker.server.http.known import Fields
from stoker.server.protocols.ollama.fields import HARMLESS, OPTIONS, WIRE_NAMES, OllamaRequest
from stoker.server.protocols.ollama.replies import OllamaExchange, chat_text, finished
from stoker.server.protocols.openai.chat import TOOLS
from stoker.server.protocols.openai.history import CALLS, in_standard_form
from stoker.server.reply_size import reply_job


class _Message(msgspec.Struct):
    role: str
    content: Any = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[Any] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    name: str | None = None  # where clients put a tool's name before there was `tool_name`

    def in_openai_form(self) -> Json:
        changed = {
            "role": self.role.lower(),
            "content": "" if self.content is None else self.content,
            "name": self.tool_name or self.name,
        }
        return msgspec.structs.asdict(self) | changed


class _ChatRequest(OllamaRequest):
    messages: list[_Message] = msgspec.field(default_factory=list)
    tools: list[Any] = msgspec.field(default_factory=list)


FIELDS = Fields(
    _ChatRequest,
    honoured="model name",
    harmless=HARMLESS,
    refused={"_debug_render_only": ()},
    options=OPTIONS,
    messages=Fields(_Message, tool_calls=CALLS),
    tools=TOOLS,
)


def prepare(model: Model, body: Json) -> OllamaExchange | Json:
    request = convert(body, _ChatRequest)
    FIELDS.check(body)
    if not request.messages:
        return finished(model.name, chat_text(), "load")
    messages = list(in_standard_form(each.in_openai_form() for each in request.messages))
    last, (thinking, effort) = messages[-1], request.thinking(model)
    conversation = read_conversation(
        messages,
        tools=[_without_blanks(tool) for tool in request.tools],
        thinking=thinking,
        reasoning_effort=effort,
        continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
        images=True,
    )
    with wire_names(WIRE_NAMES):
        job = reply_job(model, model.chat_request(conversation, request.sampling(model)))
    return OllamaExchange(job, request.stream, model, chat_text)


def _without_blanks(tool: object) -> object:
    """Go writes the unset parts of a schema as null or as an empty string."""
    match tool:
        case {"function": {"parameters": dict(schema), **function}, **rest}:
            kept = {key: value for key, value in schema.items() if value not in (None, "")}
            return rest | {"function": function | {"parameters": kept}}
    return tool
