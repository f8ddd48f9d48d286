"""Takes a request that has passed the guards to its route, in a server, the fleet or a front for replicas."""

import asyncio
import inspect
import logging
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stoker.config import ServerConfig
from stoker.errors import EngineError, RequestError, StokerError
from stoker.server.exchange import Exchange
from stoker.server.guards import check_control
from stoker.server.http.bodies import Json, for_tenant, parse_object
from stoker.server.http.errors import HttpError, problem_of
from stoker.server.ledger import CLIENT_LEFT, work_of
from stoker.server.library import Library
from stoker.server.logs import record_of
from stoker.server.pool import Pool
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.routing import Destination, destination_of
from stoker.server.transport import (
    Client,
    Intake,
    JsonResponse,
    call,
    decompress,
    error_response,
    is_compressed,
)

logger = logging.getLogger("stoker")

_BULKY_BODY = 4096
_READERS = 32  # threads for each model and route, so that a slow template or download holds up no other


class Dispatcher:
    """Answers with the route's view, and gives any error the shape of the route's protocol.

    A client that leaves cancels its request, and so whatever that is waiting for at another server.
    """

    foreseen: tuple[type[Exception], ...] = (StokerError,)  # errors that need no traceback in the log

    def __init__(self, max_body_size: int) -> None:
        self._intake = Intake(max_body_size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        destination, begun = destination_of(scope), False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            if response := await self.respond(destination, Request(scope, receive), watched_send):
                await response(scope, receive, watched_send)
        except ClientDisconnect:
            self.on_disconnect(scope)
        except Exception as error:
            if begun:
                raise  # uvicorn logs it and drops the connection, which is all that is left to do.
            if not isinstance(error, self.foreseen):
                logger.exception("%s %s failed", scope["method"], destination.route and destination.route.path)
            self.on_error(scope, error)
            await error_response(destination.protocol, error)(scope, receive, send)
        finally:
            self._intake.release(scope)

    async def respond(self, destination: Destination, request: Request, send: Send) -> Response | None:
        """None, if the answer has been sent."""
        if not isinstance(route := destination.route, Route):
            return _no_route(destination, request)
        body = await self.read_object(request)

        async def answer() -> None:
            response = await _view(route, Call(request, {**request.query_params, **destination.params}, body))
            await response(request.scope, request.receive, send)

        with closing(Client(request.receive, send)) as client:
            await client.wait_for(answer())
        return None

    async def read_object(self, request: Request, *, required: bool = False) -> Json:
        data = await self._intake.read(request)
        if data and is_compressed(request.headers):
            data = await call(partial(decompress, data, self._intake.limit), in_thread=True)
            self._intake.count(request, len(data))
        return await call(partial(parse_object, data), in_thread=len(data) > _BULKY_BODY) if data or required else {}

    def on_disconnect(self, scope: Scope) -> None:
        """The client left before its answer was whole."""

    def on_error(self, scope: Scope, error: Exception) -> None:
        """The error is about to be the answer."""


class ModelDispatcher(Dispatcher):
    """For a server that has models. A view is never cancelled here, since it may be loading or unloading one."""

    foreseen = (RequestError, EngineError)

    def __init__(self, pool: Pool, config: ServerConfig) -> None:
        super().__init__(config.max_body_size)
        self._pool, self._library = pool, Library(pool, config)
        self._config = config
        self._readers: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _READERS)
        )

    async def respond(self, destination: Destination, request: Request, send: Send) -> Response | None:
        if (route := destination.route) is None:
            return _no_route(destination, request)
        body = await self.read_object(request, required=isinstance(route, ModelRoute))
        if isinstance(route, ModelRoute):
            if not (other := route.divert(body)):
                return await self._ask_model(route, destination.protocol, request, body, send)
            if other.access == "control":
                check_control(self._config, request.headers)
            route = other
        # A scan takes a millisecond a model, which the page's polls would take from the kernels every second.
        if route.access != "public" and request.query_params.get("rescan") != "false":
            await self._library.refresh()
        return await _view(route, Call(request, {**request.query_params, **destination.params}, body, self._library))

    def on_disconnect(self, scope: Scope) -> None:
        record_of(scope).status = CLIENT_LEFT

    def on_error(self, scope: Scope, error: Exception) -> None:
        record_of(scope).note_error(error)

    async def _ask_model(
        self, route: ModelRoute, protocol: Protocol, request: Request, body: Json, send: Send
    ) -> Response | None:
        keep_alive = protocol.keep_alive(body)
        entry, name = await self._library.find((route.model_name or protocol.model_name)(body))
        entry.ask_to_stay(keep_alive)
        record = record_of(request.scope)
        record.model = name
        if len(entry.users) + len(entry.waiters) >= (most := self._config.max_requests):
            raise HttpError(429, f"{name} has {most} requests in hand (--max-requests); try again", code="queue_full")
        with closing(Client(request.receive, send)) as client, ExitStack() as holding:
            ready = holding.enter_context(self._pool.using(entry))
            try:
                if not ready.done():
                    began = time.monotonic()
                    if route.prelude and route.prelude.is_wanted(body):
                        await client.wait_with_heartbeats(ready, route.prelude(name), protocol.stream_type)
                    await client.wait_for(ready)
                    record.load_seconds = time.monotonic() - began
                # Even a short body may hold a grammar to compile or an image to download.
                async with self._readers[entry.name, route.path]:
                    model, body = for_tenant(ready.result().named(name), body | {"model": name})
                    result = await asyncio.to_thread(route.handle, model, body)
            except StokerError as error:
                if not client.prelude:
                    raise
                await client.end(client.prelude.failure(problem := problem_of(error)))
                record.status = problem.status
                record.note_error(error)
                return None
            if not isinstance(result, Exchange):
                if not client.prelude:
                    return JsonResponse(result)
                await client.end(client.prelude.whole(result))
                return None
            result.load_seconds, result.prelude = record.load_seconds, client.prelude
            try:
                if not result.streamed:
                    return await client.answer(result)
                await client.stream(result, protocol.stream_type, on_end=holding.close)
                if failure := result.job.failure:
                    record.status = problem_of(failure).status
                    record.note_error(failure)
                return None
            finally:
                record.id, record.work = result.job.id, work_of(*result.earlier_jobs, result.job)


async def _view(route: Route, asked: Call) -> Response:
    result = await call(partial(route.view, asked), in_thread=not inspect.iscoroutinefunction(route.view))
    if inspect.isawaitable(result):
        result = await result
    return result if isinstance(result, Response) else JsonResponse(result)


def _no_route(destination: Destination, request: Request) -> Response:
    status, reason = (405, "Method Not Allowed") if destination.methods else (404, "Not Found")
    error = HttpError(status, f"{reason}: {request.method} {request.scope['path']}")
    response = error_response(destination.protocol, error)
    if destination.methods:
        response.headers["allow"] = ", ".join(destination.methods)
    return response
