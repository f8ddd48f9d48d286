"""Where a request comes from, and whether its sender has a say in what is retired."""

import ipaddress
from contextlib import suppress

from starlette.requests import Request

from stoker.config import FleetConfig
from stoker.server.guards import foreign_origin, offers_key

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_OTHER_SIGNS_OF_A_PROXY = ("via", "x-forwarded-host", "x-forwarded-proto")


def is_remote(request: Request) -> bool:
    """A proxy on this machine passes on requests from elsewhere.

    Uvicorn may take `client` from X-Forwarded-For, which anyone can write, so that header alone settles it.
    """
    if request.client and not any(name in request.headers for name in _PROXY_HEADERS):
        with suppress(ValueError):
            return not ipaddress.ip_address(request.client.host).is_loopback
    return True


def is_trusted(request: Request, config: FleetConfig) -> bool:
    """Whether it has a key, or else comes from a program on this machine or from the fleet's own page there."""
    headers = request.headers
    if offers_key(config.admin_key, headers) or offers_key(config.api_key, headers):
        return True
    if is_remote(request) or any(name in headers for name in _OTHER_SIGNS_OF_A_PROXY):
        return False
    # A browser here also runs other sites' pages, and DNS rebinding makes one look like the fleet's own.
    return not foreign_origin(headers) and _names_this_machine(request)


def _names_this_machine(request: Request) -> bool:
    with suppress(ValueError):
        if (host := request.url.hostname) == "localhost":
            return True
        address = ipaddress.ip_address(host or "")
        return address.is_loopback or address.is_unspecified
    return False
