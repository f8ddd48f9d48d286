"""Finds a request's protocol and route before the guards run, so that every refusal has the right shape."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.server.protocol import Access, ModelRoute, Protocol, Route

_SCOPE_KEY = "stoker.destination"


@dataclass(frozen=True)
class Destination:
    """Without a `route`, `methods` are those that the path does have."""

    protocol: Protocol
    route: Route | ModelRoute | None = None
    params: Mapping[str, str] = field(default_factory=dict)
    methods: Sequence[str] = ()

    @property
    def access(self) -> Access:
        return self.route.access if self.route else "key"


def destination_of(scope: Scope) -> Destination:
    return cast(Destination, scope[_SCOPE_KEY])


class Router:
    """Where protocols share a path, the earlier one has it. The first also answers for paths that none claims."""

    def __init__(self, app: ASGIApp, protocols: Sequence[Protocol]) -> None:
        self._app = app
        self._tables = [(each, [(compile_path(route.path)[0], route) for route in each.routes]) for each in protocols]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope[_SCOPE_KEY] = destination = self._find(scope["method"], scope["path"], headers)
        if name := destination.protocol.request_id_header:
            send = _adding_header(send, name, headers.get(name, "")[:200] or uuid.uuid4().hex)
        await self._app(scope, receive, send)

    def _find(self, method: str, path: str, headers: Headers) -> Destination:
        tables = sorted(self._tables, key=lambda table: not (table[0].header and table[0].header in headers))
        found = [
            (protocol, route, match.groupdict())
            for spelling in dict.fromkeys((path.removesuffix("/"), path))
            for protocol, routes in tables
            for pattern, route in routes
            if (match := pattern.fullmatch(spelling))
        ]
        for protocol, route, params in found:
            if route.method == ("GET" if method == "HEAD" else method):
                return Destination(protocol, route, params)
        if found:
            return Destination(found[0][0], methods=sorted({route.method for _, route, _ in found}))
        claims = (protocol for protocol, _ in tables if protocol.prefix and path.startswith(protocol.prefix))
        return Destination(next(claims, tables[0][0]))


def _adding_header(send: Send, name: str, value: str) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (name.encode(), value.encode("latin-1"))]}
        await send(message)

    return sending
