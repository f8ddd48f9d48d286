"""Whether a request's sender has a say in what is retired."""

from starlette.requests import Request

from stoker.config import FleetConfig
from stoker.server.guards import offers_key


def is_trusted(request: Request, config: FleetConfig) -> bool:
    """Whether it has a key. Loopback proves nothing, since a proxy or a tunnel may leave no sign of itself."""
    return offers_key(config.admin_key, request.headers) or offers_key(config.api_key, request.headers)
