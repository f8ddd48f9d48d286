"""Routes for whoever runs the server: health, figures, and control of the models and their caches."""

import asyncio
import importlib
import time
from functools import partial

from starlette.responses import Response

import stoker
from stoker.config import ServerConfig
from stoker.engine.cache.store import cache_folder, erase
from stoker.errors import EngineError, RequestError
from stoker.server.guards import check_manager
from stoker.server.http.bodies import Json, model_named_in
from stoker.server.http.errors import HttpError
from stoker.server.ledger import CLIENT_LEFT, RequestLedger
from stoker.server.logs import as_json
from stoker.server.pool import Entry
from stoker.server.protocol import Call, Protocol, Route
from stoker.system.resources import resident_bytes
from stoker.system.supervisor import trouble


def operations_protocol(config: ServerConfig, ledger: RequestLedger) -> Protocol:
    return Protocol(
        [
            Route("GET", "/health", _health, "public"),
            Route("GET", "/metrics", partial(_metrics, ledger)),
            Route("GET", "/v1/stats", partial(_stats, ledger)),
            Route("POST", "/v1/cache/flush", partial(_flush, config), "control"),
            Route("POST", "/v1/models/load", _load, "control"),
            Route("POST", "/v1/models/unload", _unload, "control"),
        ]
    )


async def _health(call: Call) -> Json:
    if not all(engine.healthy for entry in call.pool.entries if entry.model for engine in entry.model.engines):
        raise EngineError("the engine has stopped")
    if cause := trouble():
        raise EngineError(cause)
    return {"status": "ok"}


async def _metrics(ledger: RequestLedger, call: Call) -> Response:
    await asyncio.to_thread(importlib.import_module, "prometheus_client")  # off the loop, and not at start-up
    from stoker.server.metrics import exposition

    return exposition(call.pool, ledger)


async def _stats(ledger: RequestLedger, call: Call) -> Json:
    return {
        "version": stoker.__version__,
        "time": time.time(),
        "started": call.pool.created,
        "resident_bytes": resident_bytes(),
        "library": call.pool.is_library,
        "budget_bytes": call.pool.budget,
        "requests": ledger.requests.total(),
        "failures": sum(count for (_, _, status), count in ledger.requests.items() if status >= 500),
        "refusals": sum(count for (_, _, status), count in ledger.requests.items() if 400 <= status < CLIENT_LEFT),
        "models": [entry.report() | {"requests_in_hand": len(entry.users)} for entry in call.pool.entries],
        "recent": [as_json(record) for record in ledger.recent],
        "recent_without_model": [as_json(record) for record in ledger.recent_without_model],
    }


async def _flush(config: ServerConfig, call: Call) -> Json:
    entries = [_named(call)] if model_named_in(call.body) else call.pool.entries
    flushed = []
    for entry in entries:
        if entry.state == "loaded":
            with call.pool.using(entry) as ready:
                for engine in (await ready).engines:
                    await asyncio.to_thread(engine.flush_cache)
            flushed.append(entry.name)
    if not any(each.disk_cache for each in (config, *(entry.config for entry in entries))):
        return {"flushed": flushed}
    await asyncio.to_thread(erase, cache_folder())
    return {"flushed": flushed, "disk_erased": True}


async def _load(call: Call) -> Json:
    try:
        entry = _named(call)
    except HttpError:
        check_manager(call.library.config, call.request)
        entry = await call.library.add(call.body["model"])
    await call.pool.load(entry)
    return entry.report()


async def _unload(call: Call) -> Json:
    await call.pool.unload(entry := _named(call))
    return entry.report()


def _named(call: Call) -> Entry:
    if not (name := model_named_in(call.body)):
        raise RequestError("model is required", "model")
    return call.pool.find(name, aliases=False)[0]
