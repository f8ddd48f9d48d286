"""`/api/generate`."""

import uuid
from dataclasses import replace

import msgspec

from stoker.chat.conversation import Conversation, Message
from stoker.chat.images.markers import with_images
from stoker.chat.infill import Gap
from stoker.chat.request import ChatRequest
from stoker.engine.request import Delta
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, convert, wire_names
from stoker.server.http.known import Fields
from stoker.server.protocols.ollama.fields import HARMLESS, OPTIONS, WIRE_NAMES, OllamaRequest
from stoker.server.protocols.ollama.replies import OllamaExchange, finished, generate_text
from stoker.server.reply_size import reply_job


class _GenerateRequest(OllamaRequest):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    context: list[int] = msgspec.field(default_factory=list)
    raw: bool = False
    images: list[str] = msgspec.field(default_factory=list)


FIELDS = Fields(
    _GenerateRequest,
    honoured="model name",
    harmless=HARMLESS,
    refused=dict.fromkeys(("template", "width", "height", "steps", "_debug_render_only"), ()),
    options=OPTIONS,
)


def prepare(model: Model, body: Json) -> OllamaExchange | Json:
    request = convert(body, _GenerateRequest)
    FIELDS.check(body)
    if not (request.prompt or request.suffix or request.images):
        return finished(model.name, generate_text(), "load")
    plain = request.raw or request.suffix or not model.template.source
    with wire_names(WIRE_NAMES):
        job = reply_job(model, (_plain if plain else _templated)(model, request))
    # Token ids alone cannot bring an image back, so such a reply has no context.
    return (OllamaExchange if plain or request.images else _WithContext)(job, request.stream, model, generate_text)


def _plain(model: Model, request: _GenerateRequest) -> ChatRequest:
    for name in ("system", "context", "think", "images"):
        if getattr(request, name):
            why = (
                "with raw" if request.raw else "with suffix" if request.suffix else "as this model has no chat template"
            )
            raise RequestError(f"{name} cannot be used, {why}", name)
    if request.suffix:
        return model.infill_request(Gap(request.prompt, request.suffix), request.sampling(model))
    return model.plain_request(request.prompt, request.sampling(model))


def _templated(model: Model, request: _GenerateRequest) -> ChatRequest:
    """After a `context`, the prompt goes on with what the template writes after an assistant's words."""
    if request.context and request.images:
        raise RequestError("context cannot be used with images; send the earlier turns to /api/chat", "context")
    marker, (thinking, effort) = uuid.uuid4().hex, request.thinking(model)
    messages = [Message("user", "."), Message("assistant", marker)] if request.context else []
    if request.system.strip() not in model.detokenize(request.context):
        messages.append(Message("system", request.system))
    question = with_images(Message("user", request.prompt), request.images, "images")
    conversation = Conversation((*messages, question), thinking=thinking, effort=effort)
    asked = model.chat_request(conversation, request.sampling(model))
    if not request.context:
        return asked
    _, found, rest = model.template.render(conversation).partition(marker)
    if not found:
        raise RequestError("context cannot be used, as this model's template leaves out earlier turns", "context")
    tokens = [*request.context, *model.text_prompt(rest, add_special_tokens=False)]
    return replace(asked, prompt=tokens, marks=(), source=model.detokenize(tokens, skip_special_tokens=True))


class _WithContext(OllamaExchange):
    def ending(self) -> Json:
        *steps, last = (event for _, event in self.job.events if isinstance(event, Delta))
        # The template closes the turn when the next one comes, so the model's own closing token is left out.
        if last.finish_reason != "stop" or isinstance(last.stop_reason, str):
            steps.append(last)
        said = (step.token_id for step in steps if step.token_id is not None)
        return super().ending() | {"context": [*self.job.requests[0].prompt, *said]}
