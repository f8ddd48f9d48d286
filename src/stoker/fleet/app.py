"""The fleet's ASGI app: the control API, the gateway, the arena and the web views, behind the server's guards."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.fleet import web
from stoker.fleet.arena.arena import Arena, keep_house
from stoker.fleet.arena.routes import arena_routes
from stoker.fleet.control import control_routes
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.routes import gateway_protocols
from stoker.server.dispatch import Dispatcher
from stoker.server.guards import guard
from stoker.server.protocol import Protocol
from stoker.server.routing import Router
from stoker.system.http import async_client


def create_app(fleet: Fleet, *, on_loopback: bool = True) -> ASGIApp:
    """It must be run with its lifespan."""
    http = async_client()
    arena = Arena(fleet, http)
    own = [*control_routes(fleet, arena.leaderboard.standing), *arena_routes(arena), *web.ROUTES]
    tables = [Protocol(own), *gateway_protocols(fleet, http)]
    guarded = guard(Dispatcher(fleet.config.max_body_size), fleet.config, on_loopback=on_loopback)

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
