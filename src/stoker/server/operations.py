"""Routes for whoever runs the server."""

from stoker.errors import EngineError
from stoker.server.bodies import Json
from stoker.server.protocol import Call, Protocol, Route


async def _health(call: Call) -> Json:
    if not all(entry.model.engine.healthy for entry in call.pool.entries if entry.model):
        raise EngineError("the engine has stopped")
    return {"status": "ok"}


PROTOCOL = Protocol([Route("GET", "/health", _health, "public")])
