"""The HTTP client. It follows no redirect and, unless asked to, uses no proxy, so a key goes only where it is sent.

Importing it takes a while, so it stays off the path of `stoker serve` and `--help`.
"""

import ssl
from functools import cache
from typing import Any

import httpx2

from stoker.errors import ConfigError

_CONNECT_SECONDS = 30
_IDLE_CONNECTIONS = 64


def client(url: httpx2.URL | str = "", key: str | None = None, *, seconds: float | None = None) -> httpx2.Client:
    """For paths below `url`, from any number of threads. `seconds` is the longest silence; None is no limit."""
    return httpx2.Client(**_settings(url, key, seconds, _IDLE_CONNECTIONS), trust_env=False)


def async_client(
    url: httpx2.URL | str = "", key: str | None = None, *, reuse: bool = True, proxies: bool = False
) -> httpx2.AsyncClient:
    """As `client`, but the caller bounds its waits. `proxies` are the environment's."""
    return httpx2.AsyncClient(**_settings(url, key, None, _IDLE_CONNECTIONS * reuse), trust_env=proxies)


def server_url(given: str) -> httpx2.URL | None:
    """With http:// unless it has a scheme. None if it is not an HTTP server's."""
    try:
        url = httpx2.URL(given if "://" in given else f"http://{given}")
    except (httpx2.InvalidURL, ValueError):
        return None
    return url if url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535 else None


def shown(url: httpx2.URL) -> str:
    """Without its password."""
    return str(url.copy_with(userinfo=b"")).rstrip("/")


def cause_of(error: httpx2.HTTPError) -> str:
    """Mostly its type alone, since a protocol error's own message can quote a key."""
    return (isinstance(error, httpx2.ConnectError) and str(error)) or type(error).__name__


def _settings(url: httpx2.URL | str, key: str | None, seconds: float | None, idle: int) -> dict[str, Any]:
    if key and not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key has a character that HTTP cannot carry")
    return {
        "base_url": url,
        # Answers are relayed or counted as they come, so none may be compressed.
        "headers": {"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {}),
        "timeout": httpx2.Timeout(seconds, connect=min(_CONNECT_SECONDS, seconds or _CONNECT_SECONDS)),
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=idle),
        "follow_redirects": False,
        "verify": _certificates(),
    }


@cache
def _certificates() -> ssl.SSLContext:
    """The system's, or those that SSL_CERT_FILE or SSL_CERT_DIR names."""
    return httpx2.create_ssl_context()
