"""The System One routes, as the server mounts them."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial

from stoker.config import ServerConfig
from stoker.decisions.questions import ShapeError
from stoker.server.http.bodies import Json
from stoker.server.protocol import Call, ModelRoute, Protocol, Route
from stoker.server.protocols.systemone.errors import refusal
from stoker.server.protocols.systemone.exchanges import permuted, separately, together

CLIENTS_DEFAULTS = ("jev-latest", "kev-latest")


def systemone_protocol(config: ServerConfig) -> Protocol:
    """The names that clients send by default mean the first model, unless a model or an alias has taken them."""
    taken = [name for each in config.each_model() for name in (each.name, *each.adapters)]
    free = [
        name
        for name in CLIENTS_DEFAULTS
        if name not in taken and not any(fnmatchcase(name, pattern) for pattern, _ in config.aliases)
    ]
    named = partial(_model_name, free)
    return Protocol(
        [
            ModelRoute("/v1/systemone", together),
            ModelRoute("/v1/systemone/separate", separately),
            ModelRoute("/v1/systemone/permute", permuted, model_name=lambda body: named(body.get("request"))),
            Route("GET", "/v1/models", partial(_list_models, free)),
        ],
        model_name=named,
        prefix="/v1/systemone",
        header="x-typesafe-sdk",
        refusal=refusal,
        request_id_header="x-typesafe-request-id",
    )


def _model_name(free: list[str], body: object) -> str | None:
    name = body.get("model") if isinstance(body, dict) else None
    if not isinstance(name, str | None):
        raise ShapeError(("model",), "must be a string", "string_type")
    return None if name in free else name


async def _list_models(free: list[str], call: Call) -> Json:
    day = datetime.fromtimestamp(call.pool.created, UTC).date().isoformat()
    cards = []
    for asked in dict.fromkeys((*call.pool.names, *CLIENTS_DEFAULTS)):
        entry, name = call.pool.find(None if asked in free else asked)
        what = "Served by stoker" if name == entry.name else f"An adapter of {entry.name}"
        cards.append({"name": asked, "description": what if asked == name else f"Means {name}", "release_date": day})
    return {"models": cards}
