"""One copy of the server, in a Ray actor. It has no socket: requests come as calls, and answers go as ASGI messages."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import replace

import ray
from ray import serve
from ray.serve._private import replica as ray_replica
from starlette.types import Message, Scope

from stoker.config import ServerConfig
from stoker.errors import EngineError, StokerError
from stoker.server.app import create_app
from stoker.server.pool import Pool
from stoker.system.resources import core_siblings

CAUSE_MARK = "stoker could not start: "

_outbox: ContextVar[Callable[[Message], None]] = ContextVar("outbox")


class Replica:
    def __init__(self, prepare: Callable[[], ServerConfig], cpus: int) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        _listen_only_where_the_node_does()
        self._start_log: list[Message] = []
        logger = logging.getLogger("stoker")
        logger.addHandler(_Forwarding())
        logger.setLevel(logging.INFO)
        starting = _outbox.set(self._start_log.append)
        try:
            config = prepare()
            config = replace(config, threads=config.threads or _physical(cpus))
            self._pool = Pool.open(config)
        except StokerError as error:
            raise RuntimeError(CAUSE_MARK + " ".join(str(error).splitlines())) from None
        finally:
            _outbox.reset(starting)
        self._app = create_app(self._pool, config, on_loopback=False)

    async def start_log(self) -> list[Message]:
        return self._start_log

    async def check_health(self) -> None:
        if not all(entry.model.engine.healthy for entry in self._pool.entries if entry.model):
            raise EngineError("the engine has stopped")

    async def answer(self, scope: Scope, body: bytes, ticket: None = None) -> AsyncIterator[list[Message]]:
        """Its own name first. Then all that has gathered since the last item, since Ray's cost is for each item."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        left, unread = asyncio.Event(), [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def run() -> None:
            _outbox.set(messages.put_nowait)
            try:
                await self._app(scope, receive, messages.put)
            finally:
                messages.put_nowait(None)

        running = asyncio.create_task(run())
        try:
            yield [{"type": "replica", "name": self._name}]
            gathered: list[Message | None] = []
            while None not in gathered:
                gathered = [await messages.get()]
                gathered += [messages.get_nowait() for _ in range(messages.qsize())]
                yield [each for each in gathered if each]
            await running
        finally:
            left.set()

    async def answer_whole(self, scope: Scope, body: bytes) -> list[Message]:
        return [message async for messages in self.answer(scope, body) for message in messages]

    def __del__(self) -> None:
        if pool := getattr(self, "_pool", None):
            pool.close()


class _Forwarding(logging.Handler):
    """A line about a request goes back with its answer, so that there is one log, in one format."""

    def emit(self, record: logging.LogRecord) -> None:
        if put := _outbox.get(None):
            fields = getattr(record, "fields", {})
            put({"type": "log", "level": record.levelno, "text": self.format(record), "fields": fields})


def _listen_only_where_the_node_does() -> None:
    """Serve opens a port that takes pickles on every interface, even in a cluster that is otherwise on loopback."""
    address, add_port = ray.util.get_node_ip_address(), getattr(ray_replica, "add_port_to_grpc_server", None)
    if add_port and (host := {"127.0.0.1": "127.0.0.1", "::1": "[::1]"}.get(address)):
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")


def _physical(cpus: int) -> int:
    """Ray counts each of a core's threads as a CPU."""
    cores = core_siblings()
    return max(1, cpus * len(cores) // sum(map(len, cores)))
