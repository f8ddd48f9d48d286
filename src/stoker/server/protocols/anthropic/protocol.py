"""Anthropic's routes, as the server mounts them."""

from datetime import UTC, datetime

from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, required_model, wire_names
from stoker.server.pool import Pool
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.protocols.anthropic.errors import anthropic_error
from stoker.server.protocols.anthropic.reply import MessageExchange, MessagePrelude
from stoker.server.protocols.anthropic.request import read_request
from stoker.server.protocols.blocks.fields import count_tokens
from stoker.server.reply_size import reply_job

_WIRE_NAMES = {"prompt": "messages", "stop": "stop_sequences", "thinking_budget": "thinking.budget_tokens"}


def _create(model: Model, body: Json) -> MessageExchange:
    request = read_request(body)
    if request.max_tokens is None:
        raise RequestError("max_tokens is required", "max_tokens")
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    budget = request.thinking.budget_tokens if request.thinking else None
    params = request.sampling(
        stop=[*request.stop_sequences, *stops], thinking_budget=request.thinking_budget if budget is None else budget
    )
    with wire_names(_WIRE_NAMES | request.renamed()):
        return MessageExchange(model, reply_job(model, model.chat_request(request.conversation(), params)), request)


def _count_tokens(model: Model, body: Json) -> Json:
    return {"input_tokens": count_tokens(model, read_request(body).conversation())}


async def _list_models(call: Call) -> Json:
    names = call.pool.names
    cards = [_card(call.pool, name) for name in names]
    first, last = (names[0], names[-1]) if names else (None, None)
    return {"data": cards, "has_more": False, "first_id": first, "last_id": last}


async def _show_model(call: Call) -> Json:
    return _card(call.pool, call.params["name"])


def _card(pool: Pool, asked: str) -> Json:
    entry, name = pool.find(asked)
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": datetime.fromtimestamp(pool.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": entry.context,
        "max_tokens": entry.context,
    }


PROTOCOL = Protocol(
    [
        ModelRoute("/v1/messages", _create, prelude=MessagePrelude),
        ModelRoute("/v1/messages/count_tokens", _count_tokens),
        Route("GET", "/v1/models", _list_models),
        Route("GET", "/v1/models/{name:path}", _show_model),
    ],
    error_body=anthropic_error,
    model_name=required_model,
    prefix="/v1/messages",
    header="anthropic-version",
)
