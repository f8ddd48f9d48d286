"""Moves bodies in and answers out, and aborts a job whose client has gone."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Send

from stoker.errors import RequestError
from stoker.server.exchange import Exchange, StagedExchange
from stoker.server.http.errors import HttpError, problem_of
from stoker.server.protocol import Protocol

T = TypeVar("T")
HEARTBEAT_SECONDS = 5.0
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def error_response(protocol: Protocol, error: Exception) -> Response:
    problem = problem_of(error)
    headers = _ERROR_HEADERS.get(problem.status)
    status, body = protocol.refusal(error) if protocol.refusal else (problem.status, protocol.error_body(problem))
    return JsonResponse(body, status, headers)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise HttpError(413, f"the body is over the limit of {limit} bytes (--max-body-size)", code="request_too_large")


async def call(work: Callable[[], T], *, in_thread: bool) -> T:
    return await asyncio.to_thread(work) if in_thread else work()


class Client:
    """The far end of a request whose body has been read. Raises ClientDisconnect once it has gone."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._send = send
        self._gone = asyncio.create_task(_disconnection(receive))

    def close(self) -> None:
        self._gone.cancel()

    async def wait_for(self, work: Awaitable[T]) -> T:
        """Cancels `work` if the client goes first."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait((task, self._gone), return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise ClientDisconnect
        finally:
            task.cancel()

    async def answer(self, exchange: Exchange) -> Response:
        # Waking the loop takes a core from the kernels, so only a stream does it for each token.
        while True:
            ended = asyncio.Event()
            with exchange.job.running(_waker(ended), each_event=False):
                await self.wait_for(ended.wait())
            if not isinstance(exchange, StagedExchange) or not await asyncio.to_thread(exchange.advance):
                break
        return await call(lambda: JsonResponse(exchange.answer()), in_thread=exchange.is_bulky)

    async def stream(self, exchange: Exchange, media_type: str) -> None:
        send, loop, news, in_thread = self._send, asyncio.get_running_loop(), asyncio.Event(), exchange.is_bulky
        self._gone.add_done_callback(lambda _: news.set())
        headers = {"content-type": media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        with exchange.job.running(_waker(news), each_event=True):
            await send({"type": "http.response.start", "status": 200, "headers": encoded})
            frames = exchange.first_frames()
            heartbeat_due = loop.time() + HEARTBEAT_SECONDS
            while True:
                if frames:
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
                    heartbeat_due = loop.time() + HEARTBEAT_SECONDS
                if exchange.job.exhausted:
                    break
                try:
                    async with asyncio.timeout_at(heartbeat_due):
                        await news.wait()
                except TimeoutError:
                    frames, heartbeat_due = exchange.heartbeat(), loop.time() + HEARTBEAT_SECONDS
                else:
                    news.clear()
                    frames = await call(exchange.frames, in_thread=in_thread)
                if self._gone.done():
                    raise ClientDisconnect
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


def is_compressed(headers: Mapping[str, str]) -> bool:
    """Raises for a body that cannot be read."""
    if headers.get("content-type", "").lower().startswith("multipart/"):
        raise RequestError("a multipart body, as with assets, is not supported; send JSON", code="api_usage_error")
    if (encoding := headers.get("content-encoding", "").strip().lower()) in ("gzip", "deflate", "br"):
        raise HttpError(415, f"Content-Encoding {encoding} is not supported; send the body as it is, or with zstd")
    return encoding == "zstd"


def decompress(data: bytes, limit: int) -> bytes:
    """Stops at `limit` bytes, whatever size the frames declare."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.ZstdFile(BytesIO(data)) as file:
            decoded = file.read(limit + 1)
    except (zstd.ZstdError, EOFError) as error:
        raise RequestError(f"the body is not valid zstd: {error}") from None
    if len(decoded) > limit:
        message = f"the decompressed body is over the limit of {limit} bytes (--max-body-size)"
        raise HttpError(413, message, code="request_too_large")
    return decoded
