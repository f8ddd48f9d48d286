"""Who may call the server. Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnections."""

import hmac
import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config import FleetConfig, ServerConfig
from stoker.server.http.errors import HttpError
from stoker.server.routing import destination_of
from stoker.server.transport import error_response

_Check = Callable[[Scope, Headers], None]

# The origins that Ollama allows by default. No site on the web can have one of them.
_LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
_LOCAL_HOSTS = ("host.docker.internal", "host.containers.internal")  # Docker's and Podman's
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_OTHER_SIGNS_OF_A_PROXY = ("via", "x-forwarded-host", "x-forwarded-proto")


def guard(app: ASGIApp, config: ServerConfig | FleetConfig, *, on_loopback: bool) -> ASGIApp:
    """Wrap `app`, inside out. CORS lies outside the key, because a browser's preflight carries none."""
    app = _checked(app, partial(_check_access, config))
    closed = _for_callers(app, config, on_loopback)
    opened = _for_callers(app, config, on_loopback, _LOCAL_ORIGINS, _LOCAL_HOSTS)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "http" and destination_of(scope).protocol.open_to_local_apps
        await (opened if is_open else closed)(scope, receive, send)

    return guarded


def _for_callers(
    app: ASGIApp,
    config: ServerConfig | FleetConfig,
    on_loopback: bool,
    pattern: str | None = None,
    hosts: tuple[str, ...] = (),
) -> ASGIApp:
    """Lets in those that `config` names, the origins that match `pattern`, and `hosts`."""
    origins = tuple(each.lower() for each in config.cors)  # as browsers send them
    if origins or pattern:
        app = CORSMiddleware(
            app, allow_origins=origins, allow_origin_regex=pattern, allow_methods=["*"], allow_headers=["*"]
        )
    if "*" not in origins:
        app = _checked(app, partial(_check_origin, origins, pattern))
    if on_loopback or config.allowed_host:
        app = _checked(app, lambda _, headers: check_host(config, headers, hosts))
    return app


def _checked(app: ASGIApp, check: _Check) -> ASGIApp:
    async def checked_app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                check(scope, Headers(scope=scope))
        except HttpError as error:
            await error_response(destination_of(scope).protocol, error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return checked_app


def _check_origin(allowed: tuple[str, ...], pattern: str | None, scope: Scope, headers: Headers) -> None:
    # CORS alone only hides the answer: a form on any site could still make the server work.
    if (
        (origin := foreign_origin(headers))
        and origin not in allowed
        and not (pattern and re.fullmatch(pattern, origin))
    ):
        raise HttpError(403, f"the origin {origin!r} is not allowed; see --cors", code="origin_not_allowed")


def _check_access(config: ServerConfig | FleetConfig, scope: Scope, headers: Headers) -> None:
    access = destination_of(scope).access
    is_admin = isinstance(config, FleetConfig) and offers_key(config.admin_key, headers)
    if access == "admin":
        check_control(config, headers)
        if not is_admin:
            message = "this needs the admin key; set STOKER_ADMIN_KEY, or send `Authorization: Bearer KEY`"
            raise HttpError(401, message, code="invalid_api_key")
    if access != "public" and config.api_key and not (is_admin or offers_key(config.api_key, headers)):
        message = "missing or wrong API key; send `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
        raise HttpError(401, message, code="invalid_api_key")
    if access == "control":
        check_control(config, headers)
    if access == "manage":
        check_manager(config, Request(scope))


def offers_key(key: str | None, headers: Headers) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered) if key else False


def check_control(config: ServerConfig | FleetConfig, headers: Headers) -> None:
    """Whatever `--cors` and `--host` say, the only page that may change the server's state is its own."""
    if "origin" not in headers:
        return
    if origin := foreign_origin(headers):
        raise HttpError(403, f"a page on {origin!r} may not control the server", code="origin_not_allowed")
    check_host(config, headers)


def check_manager(config: ServerConfig | FleetConfig, request: Request) -> None:
    """For what downloads, deletes or opens a path. If the server has a key, the request has shown it already."""
    check_control(config, request.headers)
    if not config.api_key and not is_local(request):
        message = "only a program on the server's own machine may do this, unless the server has an --api-key"
        raise HttpError(403, message, code="key_required")


def is_remote(request: Request) -> bool:
    """A proxy on this machine passes on requests from elsewhere.

    Uvicorn may take `client` from X-Forwarded-For, which anyone can write, so that header alone settles it.
    """
    if request.client and not any(name in request.headers for name in _PROXY_HEADERS):
        with suppress(ValueError):
            return not ipaddress.ip_address(request.client.host).is_loopback
    return True


def is_local(request: Request) -> bool:
    """Whether it comes straight from a program on this machine, or from the server's own page there."""
    if is_remote(request) or any(name in request.headers for name in _OTHER_SIGNS_OF_A_PROXY):
        return False
    # A browser here also runs other sites' pages, and DNS rebinding makes one look like the server's own.
    return not foreign_origin(request.headers) and _names_this_machine(request)


def _names_this_machine(request: Request) -> bool:
    with suppress(ValueError):
        if (host := request.url.hostname) == "localhost":
            return True
        address = ipaddress.ip_address(host or "")
        return address.is_loopback or address.is_unspecified
    return False


def foreign_origin(headers: Headers) -> str | None:
    origin, host = headers.get("origin"), headers.get("host")
    return None if origin in (f"http://{host}", f"https://{host}") else origin


def check_host(config: ServerConfig | FleetConfig, headers: Headers, also: tuple[str, ...] = ()) -> None:
    allowed = {_host_name(name) for name in ("localhost", config.host, *config.allowed_host, *also)}
    # DNS rebinding needs a name, so any address passes.
    name = _host_name(headers.get("host", "localhost"))
    if name not in allowed and "*" not in allowed and not _is_address(name):
        raise HttpError(403, f"the host {name!r} is not allowed; see --allowed-host", code="host_not_allowed")


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True
