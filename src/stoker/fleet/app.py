"""The fleet's ASGI app: the control API, the gateway, the arena and the web views, behind the server's guards."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import cast

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.fleet import web
from stoker.fleet.arena.arena import Arena, keep_house
from stoker.fleet.arena.routes import arena_endpoints
from stoker.fleet.control import control_endpoints
from stoker.fleet.dispatch import dispatch
from stoker.fleet.endpoint import Section
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.routes import gateway_sections
from stoker.fleet.gateway.upstream import new_client
from stoker.server.http.guards import guard
from stoker.server.http.routing import Router
from stoker.server.protocol import Route


def create_app(fleet: Fleet, *, on_loopback: bool = True) -> ASGIApp:
    """It must be run with its lifespan."""
    http = new_client()
    arena = Arena(fleet, http)
    own = [*control_endpoints(fleet, arena.leaderboard.standing), *arena_endpoints(arena), *web.ENDPOINTS]
    # The router reads only a route's method, path and access, which an endpoint has too.
    tables = [
        replace(protocol, routes=cast(Sequence[Route], endpoints))
        for endpoints, protocol in (Section(own), *gateway_sections(fleet, http))
    ]
    # The guard knows of one key and the fleet has two, so `dispatch` checks those.
    guarded = guard(partial(dispatch, fleet.config), replace(fleet.config, api_key=None), on_loopback=on_loopback)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        stopping = asyncio.Event()
        async with http, asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_house(arena, stopping))
            yield
            stopping.set()

    routed, lifecycle = Router(guarded, tables), Starlette(lifespan=lifespan)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (routed if scope["type"] == "http" else lifecycle)(scope, receive, send)

    return app
