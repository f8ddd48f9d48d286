"""The control API."""

import asyncio
from collections.abc import Callable

import msgspec

from stoker.errors import RequestError
from stoker.fleet.fleet import Fleet
from stoker.fleet.intake import submit
from stoker.fleet.release import Release, stages_to_come
from stoker.fleet.store import DEFAULT_ALIAS
from stoker.server.guards import is_remote
from stoker.server.http.bodies import Json, convert
from stoker.server.protocol import Call, Route

Standing = Callable[[Release], Json]

_POLL_SECONDS = 0.05


class _Removal(msgspec.Struct, forbid_unknown_fields=True):
    force: bool = False


class _Promotion(_Removal):
    alias: str = DEFAULT_ALIAS


def control_routes(fleet: Fleet, standing: Standing) -> list[Route]:
    """`standing` gives the fields that the arena adds to a record. It is called on a thread."""
    api = _Api(fleet, standing)
    return [
        Route("GET", "/health", api.health, "public"),
        Route("GET", "/models", api.records),
        Route("POST", "/models/submit", api.submit, "admin"),
        Route("GET", "/models/{id}", api.record),
        Route("GET", "/models/{id}/logs", api.logs),
        Route("POST", "/models/{id}/deactivate", api.deactivate, "admin"),
        Route("POST", "/models/{id}/redeploy", api.redeploy, "admin"),
        Route("POST", "/models/{id}/teardown", api.teardown, "admin"),
        Route("POST", "/models/{id}/promote", api.promote, "admin"),
        Route("GET", "/aliases", api.aliases),
        Route("POST", "/aliases/{alias}/rollback", api.rollback, "admin"),
    ]


class _Api:
    def __init__(self, fleet: Fleet, standing: Standing) -> None:
        self._fleet, self._store, self._standing = fleet, fleet.store, standing

    async def health(self, call: Call) -> Json:
        return {"status": "ok"}

    def records(self, call: Call) -> Json:
        return {"submissions": list(map(self._summary, self._store.releases()))}

    def record(self, call: Call) -> Json:
        return self._full(self._store.get(call.params["id"]))

    def logs(self, call: Call) -> Json:
        release, after = self._store.get(call.params["id"]), call.params.get("after", "0")
        if not (after.isdecimal() and len(after) < 10):
            raise RequestError("after must be the number of a line", "after")
        lines = self._store.logs(release.submission_id, int(after))
        return {"submission_id": release.submission_id, "status": release.status, "task": release.task, "lines": lines}

    def submit(self, call: Call) -> Json:
        return self._full(submit(self._fleet, call.body, remote=is_remote(call.request)))

    def redeploy(self, call: Call) -> Json:
        return self._full(self._fleet.redeploy(call.params["id"]))

    async def deactivate(self, call: Call) -> Json:
        return await self._remove(call, self._fleet.deactivate)

    async def teardown(self, call: Call) -> Json:
        return await self._remove(call, self._fleet.teardown)

    def promote(self, call: Call) -> Json:
        asked = convert(call.body, _Promotion)
        return self._fleet.promote(call.params["id"], asked.alias, force=asked.force)

    def aliases(self, call: Call) -> Json:
        return {"aliases": self._store.aliases}

    def rollback(self, call: Call) -> Json:
        return self._fleet.rollback(call.params["alias"])

    async def _remove(self, call: Call, change: Callable[..., Release]) -> Json:
        """Answers once the work is done."""
        asked = await asyncio.to_thread(change, call.params["id"], force=convert(call.body, _Removal).force)
        while (now := self._store.get(asked.submission_id)).task and now.run == asked.run:
            await asyncio.sleep(_POLL_SECONDS)
        return await asyncio.to_thread(self._full, now)

    def _summary(self, release: Release) -> Json:
        return self._fleet.record(release) | self._standing(release)

    def _full(self, release: Release) -> Json:
        stages = self._store.stages(release.submission_id)
        return self._summary(release) | {"stages": stages, "stages_to_come": stages_to_come(release, stages)}
