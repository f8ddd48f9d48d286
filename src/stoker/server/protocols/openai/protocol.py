"""OpenAI's routes, as the server mounts them."""

from functools import partial

from stoker.config import ServerConfig
from stoker.server.http.bodies import Json, required_model
from stoker.server.pool import Pool
from stoker.server.prelude import Prelude
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.protocols.openai import chat, completions, embeddings, scoring


def openai_protocol(config: ServerConfig) -> Protocol:
    prepare_chat = partial(chat.prepare, reasoning_field=config.reasoning_field)
    return Protocol(
        [
            ModelRoute("/v1/chat/completions", prepare_chat, model_name=required_model, prelude=Prelude),
            ModelRoute("/v1/completions", completions.prepare, prelude=Prelude),
            ModelRoute("/v1/embeddings", partial(embeddings.prepare, offline=config.offline)),
            *(ModelRoute(path, scoring.rerank) for path in ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking")),
            ModelRoute("/v2/rerank", scoring.rerank_v2),
            *(ModelRoute(path, scoring.score) for path in ("/v1/score", "/score")),
            ModelRoute("/v1/classify", scoring.classify),
            Route("GET", "/v1/models", _list_models),
            Route("GET", "/v1/models/{name:path}", _show_model),
        ]
    )


async def _list_models(call: Call) -> Json:
    return {"object": "list", "data": [_card(call.pool, name) for name in call.pool.names]}


async def _show_model(call: Call) -> Json:
    return _card(call.pool, call.params["name"])


def _card(pool: Pool, asked: str) -> Json:
    """As in vLLM, an adapter's card names its `parent`."""
    entry, name = pool.find(asked)
    card = {"id": name, "object": "model", "created": pool.created, "owned_by": "stoker"}
    return card | {"max_model_len": entry.context} | ({} if name == entry.name else {"parent": entry.name})
