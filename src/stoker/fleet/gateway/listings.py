"""The deployed ids and aliases, as each protocol lists its models."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import httpx2

from stoker.errors import RequestError
from stoker.fleet.endpoint import Call
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.upstream import ask
from stoker.server.http.bodies import Json
from stoker.server.protocol import Protocol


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
