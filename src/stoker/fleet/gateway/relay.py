"""Passes a request to a deployment, and its answer back as it comes."""

import logging
from collections.abc import Callable
from contextlib import aclosing

import httpx2
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.upstream import unreachable
from stoker.fleet.release import Release
from stoker.server.http.bodies import Json

logger = logging.getLogger("stoker")

# The client's keys stay here, and so do `Origin` and `Host`, which the fleet has checked.
_PASSED_ON = ("anthropic-version", "anthropic-beta", "x-request-id")
_PASSED_BACK = ("content-type", "content-length", "cache-control", "x-accel-buffering", "retry-after")


class Relay(Response):
    """`name` is looked up once, and its deployment is held until the last byte, wherever an alias moves meanwhile."""

    def __init__(
        self, fleet: Fleet, http: httpx2.AsyncClient, name: str, body_for: Callable[[Release], Json] | None = None
    ) -> None:
        super().__init__()
        self._fleet, self._http, self._name, self._body_for = fleet, http, name, body_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Request(scope)
        headers = {name: asked.headers[name] for name in _PASSED_ON if name in asked.headers}
        with self._fleet.lease(self._name) as (release, address):
            request = self._http.build_request(
                asked.method,
                address.url + scope["path"],
                params=scope["query_string"],
                headers=headers | address.headers | {"content-type": "application/json"},
                content=self._body_for and msgspec.json.encode(self._body_for(release)),
            )
            try:
                answer = await self._http.send(request, stream=True)
            except httpx2.HTTPError as error:
                raise unreachable(error) from None
            async with aclosing(answer):
                await _pass_back(answer, release.submission_id, send)


async def _pass_back(answer: httpx2.Response, submission_id: str, send: Send) -> None:
    headers = [(name.encode(), answer.headers[name].encode()) for name in _PASSED_BACK if name in answer.headers]
    await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
    try:
        async for piece in answer.aiter_raw():
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    except httpx2.HTTPError as error:
        # An unfinished answer makes uvicorn drop the connection, so the client cannot take a part for the whole.
        logger.warning("%s broke off an answer (%s)", submission_id, type(error).__name__)
    else:
        await send({"type": "http.response.body"})
