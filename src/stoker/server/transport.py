"""Moves bodies in and answers out, and aborts a job whose client has gone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from stoker.runtime.model import Model
from stoker.server.bodies import Json, parse_object
from stoker.server.errors import HttpError, describe
from stoker.server.exchange import Exchange

T = TypeVar("T")
Handler = Callable[[Model, Json], Exchange | Json]

HEARTBEAT_SECONDS = 5.0
_BULKY_BODY = 4096
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    return JsonResponse(body, status, {"www-authenticate": "Bearer"} if status == 401 else None)


def json_endpoint(handle: Handler) -> Callable[[Request], Awaitable[Response]]:
    """An endpoint for a plain function of the model and a JSON body."""

    def respond(model: Model, data: bytes) -> Response:
        result = handle(model, parse_object(data))
        return _ExchangeResponse(result) if isinstance(result, Exchange) else JsonResponse(result)

    async def endpoint(request: Request) -> Response:
        data = await _read_body(request, request.app.state.config.max_body_size)
        return await _call(partial(respond, request.app.state.model, data), in_thread=len(data) > _BULKY_BODY)

    return endpoint


async def _read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise HttpError(413, f"the body is over the limit of {limit} bytes (--max-body-size)", code="request_too_large")


async def _call(work: Callable[[], T], *, in_thread: bool) -> T:
    return await asyncio.to_thread(work) if in_thread else work()


class _ExchangeResponse(Response):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._in_thread = exchange.is_bulky

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, news = self._exchange, asyncio.Event()
        gone = asyncio.create_task(_disconnection(receive))
        gone.add_done_callback(lambda _: news.set())
        try:
            # Waking the loop takes a core from the kernels, so only a stream does it for each token.
            with exchange.job.running(_waker(news), each_event=exchange.streamed):
                if exchange.streamed:
                    await self._stream(send, news, gone)
                    return
                await news.wait()
            if not gone.done():
                response = await _call(lambda: JsonResponse(exchange.answer()), in_thread=self._in_thread)
                await response(scope, receive, send)
        finally:
            gone.cancel()

    async def _stream(self, send: Send, news: asyncio.Event, gone: asyncio.Task[None]) -> None:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        heartbeat_due = loop.time() + HEARTBEAT_SECONDS
        while not exchange.job.exhausted:
            try:
                async with asyncio.timeout_at(heartbeat_due):
                    await news.wait()
            except TimeoutError:
                frames = exchange.heartbeat()
            else:
                news.clear()
                frames = await _call(exchange.frames, in_thread=self._in_thread)
            if gone.done():
                return
            if frames:
                await send({"type": "http.response.body", "body": frames, "more_body": True})
                heartbeat_due = loop.time() + HEARTBEAT_SECONDS
        await send({"type": "http.response.body", "body": exchange.last_frames()})


def _waker(news: asyncio.Event) -> Callable[[], None]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop may have closed, and that must not reach the engine's thread.
            loop.call_soon_threadsafe(news.set)

    return wake


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
