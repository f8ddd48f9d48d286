"""The server's protocols, and Chaiverse's chat, over all the deployments."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import httpx2

from stoker.config import ServerConfig
from stoker.errors import RequestError
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.endpoint import Call, Endpoint, Section
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway import listings
from stoker.fleet.gateway.chat import Reply, converse
from stoker.fleet.gateway.defaults import with_defaults
from stoker.fleet.gateway.relay import Relay
from stoker.fleet.gateway.upstream import ask
from stoker.fleet.release import Release
from stoker.fleet.store import DEFAULT_ALIAS
from stoker.server.app import protocols
from stoker.server.http.bodies import Json, convert, required_model
from stoker.server.http.errors import HttpError
from stoker.server.protocol import ModelRoute, Protocol, Route
from stoker.server.protocols.ollama import protocol as ollama
from stoker.server.protocols.responses.request import no_such_response
from stoker.server.protocols.systemone.protocol import CLIENTS_DEFAULTS

_RESPONSE_ID = re.compile(r"resp_[\w-]{1,100}", re.ASCII)
_WRAPPERS = ("/v1/systemone/permute",)  # their `request` names the model


def gateway_sections(fleet: Fleet, http: httpx2.AsyncClient) -> list[Section]:
    """The routes are read from the server's own tables, so the gateway speaks whatever the server does."""
    gateway = _Gateway(fleet, http)
    sections = [
        Section([each for route in protocol.routes if (each := gateway.endpoint(protocol, route))], protocol)
        for protocol in protocols(ServerConfig(model="fleet"))
    ]
    return [*sections, Section([Endpoint("POST", "/models/{id}/chat", gateway.chat)])]


class _Gateway:
    def __init__(self, fleet: Fleet, http: httpx2.AsyncClient) -> None:
        self._fleet, self._http = fleet, http

    def endpoint(self, protocol: Protocol, route: Route | ModelRoute) -> Endpoint | None:
        if isinstance(route, ModelRoute):
            return Endpoint(route.method, route.path, partial(self._to_model, protocol, route))
        views: dict[str, Callable[[Call], Awaitable[object]]] = {
            "/v1/models": partial(listings.list_models, self._fleet, protocol),
            "/v1/models/{name:path}": partial(listings.show_model, self._fleet, protocol),
            "/v1/responses/resp_{key}": self._to_holder,
            "/api/tags": partial(listings.list_tags, self._fleet, self._http, route.path),
            "/api/ps": partial(listings.list_tags, self._fleet, self._http, route.path),
            "/api/show": partial(self._to_model, protocol, None),
            "/api/version": ollama.version,
        }
        return Endpoint(route.method, route.path, views[route.path]) if route.path in views else None

    async def chat(self, call: Call) -> Reply:
        form = convert(call.body, ChatForm)
        with self._fleet.lease(call.params["id"]) as (release, address):
            return await converse(self._http, release, address, form)

    async def _to_model(self, protocol: Protocol, route: ModelRoute | None, call: Call) -> Relay:
        body = call.body
        if route and route.divert(body):
            raise HttpError(403, "a deployment cannot be unloaded; use `stoker fleet deactivate`", "keep_alive")
        wraps = bool(route and route.path in _WRAPPERS and isinstance(body.get("request"), dict))
        naming = body["request"] if wraps else body
        name = (protocol.model_name(naming) or required_model(naming)).removesuffix(":latest")
        if name in CLIENTS_DEFAULTS and name not in self._fleet.store.aliases:
            name = DEFAULT_ALIAS
        earlier = body.get("previous_response_id")
        if isinstance(earlier, str) and name in self._fleet.store.aliases:
            name = await self._holder_of(earlier, first=name) or name

        def body_for(release: Release) -> Json:
            named = naming | {"model": release.submission_id}
            if wraps:
                return body | {"request": named}
            return with_defaults(route.path, named, release.submission.generation_params) if route else named

        return Relay(self._fleet, self._http, name, body_for)

    async def _to_holder(self, call: Call) -> Relay:
        response_id = f"resp_{call.params['key']}"
        if holder := await self._holder_of(response_id):
            return Relay(self._fleet, self._http, holder)
        raise no_such_response(response_id)

    async def _holder_of(self, response_id: str, first: str | None = None) -> str | None:
        """A response is stored by the deployment that wrote it, which an alias may since have left."""
        if not _RESPONSE_ID.fullmatch(response_id):
            return None
        names = [release.submission_id for release in self._fleet.store.releases("deployed")]
        for name in [first, *names] if first else names:
            with suppress(RequestError), self._fleet.lease(name) as (release, address):
                await ask(self._http, address, f"/v1/responses/{response_id}")
                return release.submission_id
        return None
