"""Where a request comes from, and whether its sender has a say in what is retired."""

import ipaddress
from contextlib import suppress

from starlette.requests import Request

from stoker.config import FleetConfig
from stoker.server.guards import offers_key

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def is_remote(request: Request) -> bool:
    """A proxy on this machine passes on requests from elsewhere.

    Uvicorn may take `client` from X-Forwarded-For, which anyone can write, so that header alone settles it.
    """
    if request.client and not any(name in request.headers for name in _PROXY_HEADERS):
        with suppress(ValueError):
            return not ipaddress.ip_address(request.client.host).is_loopback
    return True


def is_trusted(request: Request, config: FleetConfig) -> bool:
    """Whether it has a key. Loopback proves nothing, since a proxy or a tunnel may leave no sign of itself."""
    return offers_key(config.admin_key, request.headers) or offers_key(config.api_key, request.headers)
