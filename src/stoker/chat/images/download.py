"""Downloads from the hosts that the operator allows, and from no other, wherever a redirect points."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import httpx2

from stoker.errors import RequestError
from stoker.system.http import async_client

_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "stoker"}


def download(url: str, hosts: Collection[str], limit: int, seconds: float) -> bytes:
    """Stops reading once it has over `limit` bytes. Raises TimeoutError after `seconds` in all."""
    try:
        request = httpx2.Request("GET", url, headers=_HEADERS)
        _check(request.url, hosts, "is at")
        # The client's own timeouts start again with each byte, and the caller's thread may already have a loop.
        thread = ThreadPoolExecutor(1)
        try:
            work = thread.submit(asyncio.run, asyncio.wait_for(_follow(request, hosts, limit), seconds))
            return work.result(seconds)
        finally:
            thread.shutdown(wait=False)
    except RequestError:
        raise
    except (httpx2.InvalidURL, ValueError):
        raise RequestError("the image's URL is not valid") from None
    except httpx2.HTTPError as error:
        raise RequestError(f"the image could not be downloaded ({type(error).__name__})") from None


async def _follow(request: httpx2.Request, hosts: Collection[str], limit: int) -> bytes:
    async with async_client() as client:
        for _ in range(_REDIRECTS + 1):
            async with aclosing(await client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await _body(response, limit)
            request = response.next_request
            _check(request.url, hosts, "redirects to")
    raise RequestError(f"the image's URL redirects more than {_REDIRECTS} times")


async def _body(response: httpx2.Response, limit: int) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"the image could not be downloaded (HTTP {response.status_code})")
    data = bytearray()
    async for piece in response.aiter_raw():  # never decompressed, so the limit holds
        data += piece
        if len(data) > limit:
            break
    return bytes(data)


def _check(url: httpx2.URL, hosts: Collection[str], verb: str) -> None:
    """It judges the URL as the client itself has parsed it. A host with no port stands for the scheme's own."""
    if url.scheme not in _PORTS or url.userinfo:
        raise RequestError(f"the image {verb} a URL that is not plain http or https, with no user name")
    name = url.raw_host.decode()
    name, port = f"[{name}]" if ":" in name else name, _PORTS[url.scheme] if url.port is None else url.port
    spellings = {f"{name}:{port}", *([name] if port == _PORTS[url.scheme] else [])}
    if spellings.isdisjoint(host.lower() for host in hosts):
        raise RequestError(
            f"the image {verb} {min(spellings)!r:.100}, which --allowed-image-host does not name; "
            "send it as a data URL, such as data:image/png;base64,..."
        )
