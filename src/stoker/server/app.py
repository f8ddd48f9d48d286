"""The ASGI app: routes, error handlers and guards."""

import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.config import ServerConfig
from stoker.errors import EngineError, StokerError
from stoker.runtime.model import Model
from stoker.server import openai, tokens
from stoker.server.bodies import choose_model
from stoker.server.errors import HttpError
from stoker.server.guards import guard
from stoker.server.transport import Handler, JsonResponse, error_response, json_endpoint


def create_app(model: Model, config: ServerConfig, *, on_loopback: bool) -> ASGIApp:
    app = Starlette()  # FastAPI would add 0.4 s to start-up, and msgspec already checks the bodies
    app.state.model, app.state.config = model, config
    cards = openai.model_cards(model, created=int(time.time()))

    async def health(request: Request) -> Response:
        if not model.engine.healthy:
            raise EngineError("the engine has stopped")
        return JsonResponse({"status": "ok"})

    async def list_models(request: Request) -> Response:
        return JsonResponse({"object": "list", "data": list(cards.values())})

    async def show_model(request: Request) -> Response:
        return JsonResponse(cards[choose_model(model, request.path_params["name"]).name])

    app.add_route("/health", health)
    app.add_route("/v1/models", list_models)
    app.add_route("/v1/models/{name:path}", show_model)
    handlers: dict[str, Handler] = {**openai.ROUTES, **tokens.ROUTES}
    for path, handle in handlers.items():
        app.add_route(path, json_endpoint(handle), methods=["POST"])
    for kind in (StokerError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    return guard(app, config, on_loopback=on_loopback)


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    response = error_response(HttpError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"))
    response.headers.update(error.headers or {})
    return response
