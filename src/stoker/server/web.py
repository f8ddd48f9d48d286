"""Runs the app under uvicorn, and stops it."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from stoker.config import ServerConfig
from stoker.server.app import create_app
from stoker.server.http.connections import Connection, Crowd
from stoker.server.http.listener import Listener
from stoker.server.pool import Pool
from stoker.system.resources import raise_file_limit
from stoker.system.supervisor import stop_services

logger = logging.getLogger("stoker")

# Under the ten seconds that `docker stop` waits before it kills.
DRAIN_SECONDS = 8
_FAREWELL_SECONDS = 1.0
_WORKERS = 512  # that read requests. They start as needed, and the dispatcher bounds those of each route and model


def uvicorn_settings(app: ASGIApp, **more: Any) -> uvicorn.Config:
    files = raise_file_limit()
    # The rest are for models' files and children, and for the connections of a fleet to its deployments.
    http: Any = partial(Connection, crowd=Crowd(files * 3 // 4))
    return uvicorn.Config(
        app,
        http=http,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        # Longer than clients and load balancers keep an idle connection, so that none reuses a closing one.
        timeout_keep_alive=75,
        **more,
    )


class DrainingServer(uvicorn.Server):
    """SIGTERM gives requests in flight a while to finish. Ctrl-C, or a second signal, fails them at once."""

    def __init__(self, app: ASGIApp, listener: Listener, names: Sequence[str] = ()) -> None:
        super().__init__(uvicorn_settings(app, lifespan="off"))
        self._names = names
        self._listener = listener
        self._drain_until = float("inf")

    def serve_until_stopped(self) -> None:
        self._listener.listen()
        self.run([self._listener.socket])

    def serve_on_thread(self) -> None:
        self._listener.listen()
        threading.Thread(target=self.run, args=[[self._listener.socket]], daemon=True).start()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKERS, "stoker-request"))
        await super().startup(sockets)
        if self._names:
            logger.info("Ready: serving %s at %s/v1", ", ".join(self._names), self._listener.url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        drains = sig == signal.SIGTERM and not self.should_exit
        self._drain_until = time.monotonic() + (DRAIN_SECONDS if drains else 0)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cutoff = asyncio.create_task(self._cut_off_stragglers())
        await super().shutdown(sockets)
        cutoff.cancel()
        await asyncio.to_thread(stop_services)  # a thread may still wait for one, though its client has gone

    async def _cut_off_stragglers(self) -> None:
        while time.monotonic() < self._drain_until:
            await asyncio.sleep(0.05)
        await self._fail_requests()
        await asyncio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _fail_requests(self) -> None:
        """A chance to end them with an error, before their connections are cut."""


class WebServer(DrainingServer):
    def __init__(self, pool: Pool, config: ServerConfig, listener: Listener) -> None:
        app = create_app(pool, config, on_loopback=listener.on_loopback)
        super().__init__(app, listener, [entry.name for entry in pool.entries] or ["the library"])
        self._pool = pool

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._pool.start()
        await super().startup(sockets)

    async def _fail_requests(self) -> None:
        await self._pool.stop()
        await asyncio.to_thread(stop_services)
