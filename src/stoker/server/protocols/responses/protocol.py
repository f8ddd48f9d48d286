"""The routes of Responses, as the server mounts them."""

from functools import partial

from stoker.config import ServerConfig
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, required_model, wire_names
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.protocols.blocks.fields import count_tokens
from stoker.server.protocols.responses.reply import ResponseExchange, ResponsePrelude
from stoker.server.protocols.responses.request import no_such_response, read_turn
from stoker.server.protocols.responses.store import Store
from stoker.server.reply_size import reply_job

_WIRE_NAMES = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


def responses_protocol(config: ServerConfig) -> Protocol:
    store = Store(config.response_store_size)
    return Protocol(
        [
            ModelRoute("/v1/responses", partial(_create, store), prelude=ResponsePrelude),
            ModelRoute("/v1/responses/input_tokens", partial(_count, store)),
            Route("GET", "/v1/responses/resp_{key}", partial(_retrieve, store)),
            Route("DELETE", "/v1/responses/resp_{key}", partial(_delete, store)),
        ],
        model_name=required_model,
        prefix="/v1/responses",
    )


def _create(store: Store, model: Model, body: Json) -> ResponseExchange:
    turn = read_turn(body, store)
    with wire_names(_WIRE_NAMES | turn.request.renamed()):
        job = reply_job(model, model.chat_request(turn.conversation, turn.request.params()))
        return ResponseExchange(model, job, turn, store)


def _count(store: Store, model: Model, body: Json) -> Json:
    return {"object": "response.input_tokens", "input_tokens": count_tokens(model, read_turn(body, store).conversation)}


def _retrieve(store: Store, call: Call) -> Json:
    if call.params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed again", "stream", "unsupported_parameter")
    if record := store.get(_id(call)):
        return record.response
    raise no_such_response(_id(call))


def _delete(store: Store, call: Call) -> Json:
    if store.delete(_id(call)):
        return {"id": _id(call), "object": "response", "deleted": True}
    raise no_such_response(_id(call))


def _id(call: Call) -> str:
    return f"resp_{call.params['key']}"
