"""The server's protocols, and Chaiverse's chat, over all the deployments."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import httpx2

from stoker.config import ServerConfig
from stoker.errors import RequestError
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.endpoint import Call, Endpoint, Section
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.chat import Reply, converse
from stoker.fleet.gateway.defaults import with_defaults
from stoker.fleet.gateway.relay import Relay
from stoker.fleet.gateway.upstream import ask
from stoker.fleet.release import Release
from stoker.server import ollama
from stoker.server.app import protocols
from stoker.server.bodies import Json, convert, required_model
from stoker.server.errors import HttpError
from stoker.server.protocol import ModelRoute, Protocol, Route
from stoker.server.responses.request import no_such_response

_RESPONSE_ID = re.compile(r"resp_[\w-]{1,100}", re.ASCII)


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
            "/v1/models": partial(self._list_cards, protocol),
            "/v1/models/{name:path}": partial(self._show_card, protocol),
            "/v1/responses/resp_{key}": self._to_holder,
            "/api/tags": partial(self._list_tags, route.path),
            "/api/ps": partial(self._list_tags, route.path),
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
        name = (protocol.model_name(body) or required_model(body)).removesuffix(":latest")
        earlier = body.get("previous_response_id")
        if isinstance(earlier, str) and name in self._fleet.store.aliases:
            name = await self._holder_of(earlier, first=name) or name

        def body_for(release: Release) -> Json:
            named = body | {"model": release.submission_id}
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

    def _names(self) -> list[str]:
        store = self._fleet.store
        ids = [release.submission_id for release in store.releases("deployed")]
        return [*(alias for each in ids for alias in store.aliases_of(each)), *ids]

    async def _list_cards(self, protocol: Protocol, call: Call) -> Json:
        names = self._names()
        ends = {"first_id": names[0], "last_id": names[-1]} if names else {"first_id": None, "last_id": None}
        frame = {"has_more": False, **ends} if protocol.header else {"object": "list"}
        return frame | {"data": [self._card(protocol, name) for name in names]}

    async def _show_card(self, protocol: Protocol, call: Call) -> Json:
        return self._card(protocol, call.params["name"])

    def _card(self, protocol: Protocol, name: str) -> Json:
        release = self._fleet.store.get(name)
        if protocol.header:  # Anthropic's
            created = datetime.fromtimestamp(int(release.created), UTC)
            stage = "active" if release.status == "deployed" else "retired"
            return {"type": "model", "id": name, "display_name": name, "created_at": created, "lifecycle": stage}
        card = {"id": name, "object": "model", "created": int(release.created), "owned_by": "stoker"}
        return card | {"root": release.submission_id}

    async def _list_tags(self, path: str, call: Call) -> Json:
        """Only a deployment knows its file's details. One that is restarting is left out."""

        async def cards_of(name: str) -> list[Json]:
            with suppress(RequestError), self._fleet.lease(name) as (release, address):
                cards = (await ask(self._http, address, path))["models"]
                return [card | {"name": name, "model": name} for card in cards if card["name"] == release.submission_id]
            return []

        return {"models": [card for cards in await asyncio.gather(*map(cards_of, self._names())) for card in cards]}
