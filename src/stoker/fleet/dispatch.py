"""Takes a request that has passed the server's guards to its endpoint."""

import inspect
import logging
from contextlib import closing, suppress
from functools import partial
from typing import cast

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stoker.config import FleetConfig
from stoker.errors import StokerError
from stoker.fleet.endpoint import Call, Endpoint
from stoker.server.http.bodies import Json
from stoker.server.http.dispatch import no_route, read_object
from stoker.server.http.errors import HttpError
from stoker.server.http.guards import check_control, check_key
from stoker.server.http.routing import destination_of
from stoker.server.http.transport import Client, JsonResponse, call, error_response

logger = logging.getLogger("stoker")


async def dispatch(config: FleetConfig, scope: Scope, receive: Receive, send: Send) -> None:
    destination, request, begun = destination_of(scope), Request(scope, receive), False

    async def watched_send(message: Message) -> None:
        nonlocal begun
        begun = True
        await send(message)

    async def answer(endpoint: Endpoint, body: Json) -> None:
        view = partial(endpoint.view, Call(request, {**request.query_params, **destination.params}, body))
        result = await call(view, in_thread=not inspect.iscoroutinefunction(endpoint.view))
        if inspect.isawaitable(result):
            result = await result
        await (result if isinstance(result, Response) else JsonResponse(result))(scope, receive, watched_send)

    try:
        _check_access(config, destination.access, request.headers)
        if destination.route is None:
            await no_route(destination, request)(scope, receive, watched_send)
            return
        body = await read_object(request, config.max_body_size)
        # A client that leaves cancels its request here, and so at the deployment too.
        with closing(Client(receive, send)) as client:
            await client.wait_for(answer(cast(Endpoint, destination.route), body))
    except ClientDisconnect:
        pass
    except Exception as error:
        if begun:
            raise
        if not isinstance(error, StokerError):
            logger.exception("%s %s failed", scope["method"], destination.route and destination.route.path)
        await error_response(destination.protocol, error)(scope, receive, send)


def _check_access(config: FleetConfig, access: str, headers: Headers) -> None:
    if access == "admin":
        check_control(config, headers)
    if access == "public" or _offers(config.admin_key, headers):
        return
    if access == "admin":
        message = "this needs the admin key; set STOKER_ADMIN_KEY, or send `Authorization: Bearer KEY`"
        raise HttpError(401, message, code="invalid_api_key")
    if config.api_key:
        check_key(config.api_key.encode(), headers)


def _offers(key: str | None, headers: Headers) -> bool:
    if key:
        with suppress(HttpError):
            check_key(key.encode(), headers)
            return True
    return False
