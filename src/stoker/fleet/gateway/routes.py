"""The server's protocols, and Chaiverse's chat, over all the deployments."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import httpx2
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.config import ServerConfig
from stoker.errors import RequestError
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.chat import Reply, converse
from stoker.fleet.gateway.upstream import ask, unreachable
from stoker.fleet.release import Release
from stoker.fleet.store import DEFAULT_ALIAS
from stoker.fleet.submission import GenerationParams
from stoker.server.app import protocols
from stoker.server.http.bodies import Json, convert, required_model
from stoker.server.http.errors import HttpError
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.protocols.ollama import protocol as ollama
from stoker.server.protocols.responses.request import no_such_response
from stoker.server.protocols.systemone import CLIENTS_DEFAULTS

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STOPS = ("stop", "stop_sequences")
_STRUCTURES = (
    *("tools", "format", "json_schema", "regex", "choices", "grammar", "ebnf", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_FLAT = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_OLLAMA = ("/api/chat", "/api/generate")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_HOLDERS = ("messages", "input", "content", "output")
_OWN_SPELLINGS = {"/v1/messages": {"stop": "stop_sequences"}, "/v1/responses": {"max_tokens": "max_output_tokens"}}
logger = logging.getLogger("stoker")
# The client's keys stay here, and so do `Origin` and `Host`, which the fleet has checked.
_PASSED_ON = ("anthropic-version", "anthropic-beta", "x-request-id")
_PASSED_BACK = ("content-type", "content-length", "cache-control", "x-accel-buffering", "retry-after")
_RESPONSE_ID = re.compile(r"resp_[\w-]{1,100}", re.ASCII)
_WRAPPERS = ("/v1/systemone/permute",)  # their `request` names the model


def with_defaults(path: str, body: Json, params: GenerationParams) -> Json:
    """What the request sets wins. A route that generates nothing is left alone."""
    defaults = params.request_fields()
    if _has_images(body):  # which a reward model cannot read
        del defaults["best_of"]
    if _is_structured(body):  # a call or JSON would be cut at its first newline
        del defaults["stop"]
    if path in _OLLAMA and isinstance(options := body.get("options") or {}, dict):
        defaults["num_predict"] = defaults.pop("max_tokens")
        return body | {"options": _filled(options, defaults)}
    if path not in _FLAT:
        return body
    for spellings in (_LIMITS, _STOPS):
        if any(body.get(name) is not None for name in spellings):
            defaults.pop(spellings[0], None)
    # Several choices, or a scored prompt with no reply, are not a choice of one reply.
    if body.get("n") not in (None, 1) or body.get("max_tokens") == 0:
        defaults.pop("best_of", None)
    for name, spelling in _OWN_SPELLINGS.get(path, {}).items():
        if name in defaults:
            defaults[spelling] = defaults.pop(name)
    return _filled(body, defaults)


def _filled(given: Json, defaults: Json) -> Json:
    return given | {name: value for name, value in defaults.items() if given.get(name) is None}


def _is_structured(body: Json) -> bool:
    """Whether it offers tools or has a constraint, in any protocol's spelling."""
    formats = [each.get("format") for name in ("text", "output_config") if isinstance(each := body.get(name), dict)]
    formats += [body.get("response_format"), body.get("output_format")]
    has_format = any(isinstance(each, dict) and each.get("type") != "text" for each in formats)
    return has_format or any(body.get(name) for name in _STRUCTURES)


def _has_images(value: object) -> bool:
    if isinstance(value, dict):
        if value.get("images") or value.get("type") in _IMAGE_PARTS:
            return True
        value = [value.get(name) for name in _HOLDERS]
    return isinstance(value, list) and any(map(_has_images, value))


async def list_models(fleet: Fleet, protocol: Protocol, call: Call) -> Json:
    names = _names(fleet)
    cards = [_card(fleet, protocol, name) for name in names]
    match protocol.prefix:
        case "/v1/messages":
            first, last = (names[0], names[-1]) if names else (None, None)
            return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
        case "/v1/systemone":
            return {"models": cards}
    return {"object": "list", "data": cards}


async def show_model(fleet: Fleet, protocol: Protocol, call: Call) -> Json:
    return _card(fleet, protocol, call.params["name"])


async def list_tags(fleet: Fleet, http: httpx2.AsyncClient, path: str, call: Call) -> Json:
    """Ollama's cards have details that only a deployment knows, so one that is restarting is left out."""

    async def cards_of(name: str) -> list[Json]:
        with suppress(RequestError), fleet.lease(name) as (release, address):
            cards = (await ask(http, address, path))["models"]
            return [card | {"name": name, "model": name} for card in cards if card["name"] == release.submission_id]
        return []

    return {"models": [card for cards in await asyncio.gather(*map(cards_of, _names(fleet))) for card in cards]}


def _names(fleet: Fleet) -> list[str]:
    ids = [release.submission_id for release in fleet.store.releases("deployed")]
    return [*(alias for each in ids for alias in fleet.store.aliases_of(each)), *ids]


def _card(fleet: Fleet, protocol: Protocol, name: str) -> Json:
    release = fleet.store.get(name)
    created = datetime.fromtimestamp(int(release.created), UTC)
    match protocol.prefix:
        case "/v1/messages":
            stage = "active" if release.status == "deployed" else "retired"
            return {"type": "model", "id": name, "display_name": name, "created_at": created, "lifecycle": stage}
        case "/v1/systemone":
            return {"name": name, "description": release.submission.model_repo, "release_date": created.date()}
    card = {"id": name, "object": "model", "created": int(release.created), "owned_by": "stoker"}
    return card | {"root": release.submission_id}


class Relay(Response):
    """`name` is looked up once, and its deployment is held until the last byte, wherever an alias moves meanwhile."""

    def __init__(
        self, fleet: Fleet, http: httpx2.AsyncClient, name: str, body_for: Callable[[Release], Json] | None = None
    ) -> None:
        super().__init__()
        self._fleet, self._http, self._name, self._body_for = fleet, http, name, body_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Request(scope)
        headers = {name: asked.headers[name] for name in _PASSED_ON if name in asked.headers}
        with self._fleet.lease(self._name) as (release, address):
            request = self._http.build_request(
                asked.method,
                address.url + scope["path"],
                params=scope["query_string"],
                headers=headers | address.headers | {"content-type": "application/json"},
                content=self._body_for and msgspec.json.encode(self._body_for(release)),
            )
            try:
                answer = await self._http.send(request, stream=True)
            except httpx2.HTTPError as error:
                raise unreachable(error) from None
            async with aclosing(answer):
                await _pass_back(answer, release.submission_id, send)


async def _pass_back(answer: httpx2.Response, submission_id: str, send: Send) -> None:
    headers = [(name.encode(), answer.headers[name].encode()) for name in _PASSED_BACK if name in answer.headers]
    await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
    try:
        async for piece in answer.aiter_raw():
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    except httpx2.HTTPError as error:
        # An unfinished answer makes uvicorn drop the connection, so the client cannot take a part for the whole.
        logger.warning("%s broke off an answer (%s)", submission_id, type(error).__name__)
    else:
        await send({"type": "http.response.body"})


def gateway_protocols(fleet: Fleet, http: httpx2.AsyncClient) -> list[Protocol]:
    """The routes are read from the server's own tables, so the gateway speaks whatever the server does."""
    gateway = _Gateway(fleet, http)
    relayed = [
        replace(protocol, routes=[each for route in protocol.routes if (each := gateway.route(protocol, route))])
        for protocol in protocols(ServerConfig(model="fleet"))
    ]
    return [*relayed, Protocol([Route("POST", "/models/{id}/chat", gateway.chat)])]


class _Gateway:
    def __init__(self, fleet: Fleet, http: httpx2.AsyncClient) -> None:
        self._fleet, self._http = fleet, http

    def route(self, protocol: Protocol, route: Route | ModelRoute) -> Route | None:
        if isinstance(route, ModelRoute):
            return Route(route.method, route.path, partial(self._to_model, protocol, route))
        views: dict[str, Callable[[Call], Awaitable[object]]] = {
            "/v1/models": partial(list_models, self._fleet, protocol),
            "/v1/models/{name:path}": partial(show_model, self._fleet, protocol),
            "/v1/responses/resp_{key}": self._to_holder,
            "/v1/systemone/identity": self._identity,
            "/api/tags": partial(list_tags, self._fleet, self._http, route.path),
            "/api/ps": partial(list_tags, self._fleet, self._http, route.path),
            "/api/show": partial(self._to_model, protocol, None),
            "/api/version": ollama.version,
        }
        return Route(route.method, route.path, views[route.path]) if route.path in views else None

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
        name = self._meant(protocol.model_name(naming) or required_model(naming))
        earlier = body.get("previous_response_id")
        if isinstance(earlier, str) and name in self._fleet.store.aliases:
            name = await self._holder_of(earlier, first=name) or name

        def body_for(release: Release) -> Json:
            named = naming | {"model": release.submission_id}
            if wraps:
                return body | {"request": named}
            return with_defaults(route.path, named, release.submission.generation_params) if route else named

        return Relay(self._fleet, self._http, name, body_for)

    def _meant(self, name: str) -> str:
        name = name.removesuffix(":latest")
        return DEFAULT_ALIAS if name in CLIENTS_DEFAULTS and name not in self._fleet.store.aliases else name

    async def _identity(self, call: Call) -> Json:
        with self._fleet.lease(self._meant(call.params.get("model", DEFAULT_ALIAS))) as (release, address):
            return await ask(self._http, address, f"/v1/systemone/identity?model={release.submission_id}")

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
