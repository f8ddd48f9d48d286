"""The ASGI app: its protocols, behind the guards. FastAPI would add 0.4 s to start-up."""

from starlette.types import ASGIApp

from stoker.config import ServerConfig
from stoker.server import operations, tokens
from stoker.server.dispatch import Dispatcher
from stoker.server.guards import guard
from stoker.server.openai.protocol import openai_protocol
from stoker.server.pool import Pool
from stoker.server.protocol import Protocol
from stoker.server.routing import Router


def protocols(config: ServerConfig) -> list[Protocol]:
    """The APIs that clients speak."""
    return [
        openai_protocol(config),
        tokens.PROTOCOL,
    ]


def create_app(pool: Pool, config: ServerConfig, *, on_loopback: bool) -> ASGIApp:
    guarded = guard(Dispatcher(pool, config), config, on_loopback=on_loopback)
    return Router(guarded, [*protocols(config), operations.PROTOCOL])
