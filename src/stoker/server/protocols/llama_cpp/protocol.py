"""`/completion` and `/infill`."""

from typing import Any

from stoker.chat.infill import Gap
from stoker.chat.request import ChatRequest
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, convert, wire_names
from stoker.server.prelude import Prelude
from stoker.server.protocol import ModelRoute, Protocol
from stoker.server.protocols.llama_cpp.lines import LineLimitedJob
from stoker.server.protocols.llama_cpp.reply import LlamaExchange
from stoker.server.protocols.llama_cpp.request import (
    WIRE_NAMES,
    CompletionRequest,
    InfillRequest,
    LlamaRequest,
    fields_of,
)
from stoker.server.reply_size import reply_job

_COMPLETION_FIELDS, _INFILL_FIELDS = fields_of(CompletionRequest), fields_of(InfillRequest)


def _complete(model: Model, body: Json) -> LlamaExchange:
    request = convert(body, CompletionRequest)
    _COMPLETION_FIELDS.check(body)
    with wire_names(WIRE_NAMES):
        return _exchange(model, model.plain_request(_prompt(model, request.prompt), request.params(model)), request)


def _infill(model: Model, body: Json) -> LlamaExchange:
    request = convert(body, InfillRequest)
    _INFILL_FIELDS.check(body)
    files = [(each.filename, each.text) for each in request.input_extra]
    with wire_names(WIRE_NAMES):
        gap = Gap(request.input_prefix, request.input_suffix, request.prompt, files)
        return _exchange(model, model.infill_request(gap, request.params(model)), request)


def _exchange(model: Model, asked: ChatRequest, request: LlamaRequest) -> LlamaExchange:
    job = reply_job(model, asked)
    if request.n_indent > 0 or request.t_max_predict_ms > 0:
        job = LineLimitedJob(model.engine, job.requests[0], request.n_indent, request.t_max_predict_ms / 1000)
    return LlamaExchange(model, job, request)


def _prompt(model: Model, given: str | list[Any]) -> str | list[int]:
    """A list is one prompt if it has a token id. Its texts are tokenised, and only a first one gets a BOS."""
    if isinstance(given, str):
        return given
    if not all(type(each) in (int, str) for each in given) or (given[1:] and int not in map(type, given)):
        message = "prompt must be a text, or a list of token ids and texts; send several prompts to /v1/completions"
        raise RequestError(message, "prompt")
    return [
        token
        for at, each in enumerate(given)
        for token in (model.text_prompt(each, add_special_tokens=not at) if isinstance(each, str) else [each])
    ]


PROTOCOL = Protocol(
    [
        ModelRoute("/completion", _complete, prelude=Prelude),
        ModelRoute("/completions", _complete, prelude=Prelude),
        ModelRoute("/infill", _infill, prelude=Prelude),
    ]
)
