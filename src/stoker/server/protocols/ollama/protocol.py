"""Ollama's protocol."""

from functools import partial

from stoker.server.http.bodies import Json
from stoker.server.http.errors import Problem
from stoker.server.http.framing import NDJSON
from stoker.server.protocol import ModelRoute, Protocol, Route
from stoker.server.protocols.ollama import chat, embed, generate, managing, models
from stoker.server.protocols.ollama.fields import keep_alive, model_name
from stoker.server.protocols.ollama.replies import ChatPrelude, GeneratePrelude, chat_text, generate_text

# Clients compare this with Ollama's releases to decide what they may send, so it cannot be stoker's own.
_VERSION = "0.13.0"


async def version(call: object) -> Json:
    return {"version": _VERSION}


def _error(problem: Problem) -> Json:
    return {"error": problem.message}


PROTOCOL = Protocol(
    [
        ModelRoute("/api/chat", chat.prepare, partial(models.unloading, "messages", chat_text), prelude=ChatPrelude),
        ModelRoute(
            "/api/generate",
            generate.prepare,
            partial(models.unloading, "prompt", generate_text),
            prelude=GeneratePrelude,
        ),
        ModelRoute("/api/embed", embed.embed),
        ModelRoute("/api/embeddings", embed.embed_one),
        Route("GET", "/api/tags", models.listed),
        Route("POST", "/api/show", models.shown),
        Route("GET", "/api/ps", models.loaded),
        Route("POST", "/api/pull", managing.pull, "manage"),
        Route("POST", "/api/create", managing.create, "manage"),
        Route("POST", "/api/copy", managing.copy, "manage"),
        Route("DELETE", "/api/delete", managing.delete, "manage"),
        Route("GET", "/api/version", version),
    ],
    error_body=_error,
    stream_type=NDJSON,
    model_name=model_name,
    keep_alive=keep_alive,
    prefix="/api/",
    open_to_local_apps=True,
)
