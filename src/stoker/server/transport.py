"""Moves bodies in and answers out, and aborts a job whose client has gone."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from stoker.errors import RequestError
from stoker.server.exchange import Exchange, StagedExchange
from stoker.server.http.errors import HttpError, problem_of
from stoker.server.prelude import Prelude
from stoker.server.protocol import Protocol

T = TypeVar("T")
HEARTBEAT_SECONDS = 5.0
_SMALL_BODY, _LARGEST_BODIES, _SILENT_SECONDS = 2**18, 8, 60
_SLOWEST_UPLOAD = 2**13  # bytes a second, so that a trickle cannot keep its share of the intake for ever
_wording = threading.Lock()  # a bulky answer takes several times its size until it is bytes
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def error_response(protocol: Protocol, error: Exception) -> Response:
    problem = problem_of(error)
    headers = _ERROR_HEADERS.get(problem.status)
    status, body = protocol.refusal(error) if protocol.refusal else (problem.status, protocol.error_body(problem))
    return JsonResponse(body, status, headers)


class Intake:
    """Reads bodies of up to `limit` bytes. Parsed, a body takes many times its size, so few large ones are let in."""

    def __init__(self, limit: int) -> None:
        self.limit, self._most = limit, _LARGEST_BODIES * max(limit, 16 * 2**20)
        self._held: dict[int, int] = {}  # bytes, by request

    async def read(self, request: Request) -> bytes:
        body, loop = bytearray(), asyncio.get_running_loop()
        began = loop.time()
        if int(request.headers.get("content-length", 0)) > self.limit:
            raise self._too_large()
        try:
            async with asyncio.timeout(_SILENT_SECONDS) as silence:
                async for piece in request.stream():
                    body += piece
                    self.count(request, len(body))
                    allowed = min(loop.time(), began + len(body) / _SLOWEST_UPLOAD)
                    silence.reschedule(allowed + _SILENT_SECONDS)
        except TimeoutError:
            raise HttpError(408, "the body stopped coming, or came too slowly") from None
        return bytes(body)

    def count(self, request: Request, size: int) -> None:
        """Until `release`."""
        if size > self.limit:
            raise self._too_large()
        if size > _SMALL_BODY:
            self._held[id(request.scope)] = size
            if sum(self._held.values()) > self._most:
                self.release(request.scope)
                message = f"the server has {self._most} bytes of large requests in hand; try again"
                raise HttpError(429, message, code="queue_full")

    def release(self, scope: Scope) -> None:
        self._held.pop(id(scope), None)

    def _too_large(self) -> HttpError:
        message = f"the body is over the limit of {self.limit} bytes (--max-body-size)"
        return HttpError(413, message, code="request_too_large")


async def call(work: Callable[[], T], *, in_thread: bool) -> T:
    return await asyncio.to_thread(work) if in_thread else work()


class Client:
    """The far end of a request whose body has been read. Raises ClientDisconnect once it has gone."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._send = send
        self._gone = asyncio.create_task(_disconnection(receive))
        self.prelude: Prelude | None = None  # once that has opened the stream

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

    async def wait_with_heartbeats(self, ready: asyncio.Future[T], prelude: Prelude, media_type: str) -> None:
        """The stream opens only with the first heartbeat, so that after a short wait a refusal has its own status."""
        while not ready.done():
            await asyncio.wait((ready, self._gone), timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if self._gone.done():
                ready.cancel()
                raise ClientDisconnect
            if not ready.done():
                await self._open(media_type)
                self.prelude = prelude
                await self._send({"type": "http.response.body", "body": prelude.heartbeat(), "more_body": True})

    async def end(self, frames: bytes) -> None:
        await self._send({"type": "http.response.body", "body": frames})

    async def _open(self, media_type: str) -> None:
        if not self.prelude:
            headers = {"content-type": media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def answer(self, exchange: Exchange) -> Response:
        # Waking the loop takes a core from the kernels, so only a stream does it for each token.
        while True:
            ended = asyncio.Event()
            with exchange.job.running(_waker(ended.set), each_event=False):
                await self.wait_for(ended.wait())
            if not isinstance(exchange, StagedExchange) or not await asyncio.to_thread(exchange.advance):
                break
        return (
            await asyncio.to_thread(_bulky_answer, exchange) if exchange.is_bulky else JsonResponse(exchange.answer())
        )

    async def stream(self, exchange: Exchange, media_type: str, on_end: Callable[[], None]) -> None:
        """`on_end` is called once the engine has done its part, however far the client has read."""
        send, loop, news, in_thread = self._send, asyncio.get_running_loop(), asyncio.Event(), exchange.is_bulky
        self._gone.add_done_callback(lambda _: news.set())

        def on_news() -> None:
            news.set()
            if exchange.job.ended:
                on_end()

        with exchange.job.running(_waker(on_news), each_event=True):
            await self._open(media_type)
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
        await self.end(exchange.last_frames())


def _bulky_answer(exchange: Exchange) -> Response:
    with _wording:
        return JsonResponse(exchange.answer())


def _waker(callback: Callable[[], None]) -> Callable[[], None]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop may have closed, and that must not reach the engine's thread.
            loop.call_soon_threadsafe(callback)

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
