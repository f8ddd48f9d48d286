"""The ASGI app: its protocols, behind the guards. FastAPI would add 0.4 s to start-up."""

from starlette.types import ASGIApp

from stoker.config import ServerConfig
from stoker.server import page
from stoker.server.dispatch import ModelDispatcher
from stoker.server.guards import guard
from stoker.server.ledger import RequestLedger
from stoker.server.logs import recorded
from stoker.server.pool import Pool
from stoker.server.protocol import Protocol
from stoker.server.protocols import probes, tokens
from stoker.server.protocols.anthropic.protocol import PROTOCOL as ANTHROPIC
from stoker.server.protocols.llama_cpp.protocol import PROTOCOL as LLAMA_CPP
from stoker.server.protocols.ollama import protocol
from stoker.server.protocols.openai.protocol import openai_protocol
from stoker.server.protocols.operations import operations_protocol
from stoker.server.protocols.responses.protocol import responses_protocol
from stoker.server.protocols.systemone import systemone_protocol
from stoker.server.routing import Router


def protocols(config: ServerConfig) -> list[Protocol]:
    """The APIs that clients speak."""
    return [
        openai_protocol(config),
        responses_protocol(config),
        ANTHROPIC,
        protocol.PROTOCOL,
        LLAMA_CPP,
        tokens.PROTOCOL,
        systemone_protocol(config),
    ]


def all_protocols(config: ServerConfig, ledger: RequestLedger) -> list[Protocol]:
    return [*protocols(config), operations_protocol(config, ledger), probes.PROTOCOL, page.PROTOCOL]


def create_app(pool: Pool, config: ServerConfig, *, on_loopback: bool) -> ASGIApp:
    ledger = RequestLedger()
    guarded = guard(ModelDispatcher(pool, config), config, on_loopback=on_loopback)
    return Router(recorded(guarded, ledger, logged=config.log_requests), all_protocols(config, ledger))
