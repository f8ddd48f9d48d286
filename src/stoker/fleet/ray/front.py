"""The ASGI app in front of the replicas: it checks access, picks one, and relays its answer."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import fields
from functools import partial
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector, CollectorRegistry
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope, Send

from stoker.config import ServerConfig
from stoker.engine.interface import Stats
from stoker.errors import EngineError, RequestError
from stoker.fleet.ray.affinity import Affinity, Ticket, fingerprints
from stoker.server.app import all_protocols
from stoker.server.dispatch import Dispatcher
from stoker.server.guards import guard
from stoker.server.http.bodies import Json, parse_object
from stoker.server.ledger import RequestLedger
from stoker.server.routing import Destination, Router
from stoker.server.transport import Client, call, decompress, is_compressed

_TOTALS = ("requests", "failures", "resident_bytes", "budget_bytes")
_MODEL_TOTALS = (*(each.name for each in fields(Stats)), "loads", "awaiting_load", "share_bytes")
logger = logging.getLogger("stoker")
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string", "client")
_SECRET_HEADERS = (b"authorization", b"x-api-key")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]+")
_ATTEMPTS = 3
_PATIENCE_SECONDS, _HEALTH_PATIENCE_SECONDS = 120.0, 5.0  # for a replica to take a request
_LOST = (RayError, RayServeException)
Say = Callable[[Message], None]  # takes a line of a replica's log


def merge_stats(bodies: Mapping[str, bytes]) -> bytes:
    """Totals, in the form of one server's, and each replica's own under `replicas`."""
    reports = {name: msgspec.json.decode(body, type=Json) for name, body in bodies.items()}
    each = list(reports.values())
    models = zip(*(report["models"] for report in each), strict=True)
    recent = sorted((row for report in each for row in report.pop("recent")), key=lambda row: row["time"])
    merged = _summed(each, _TOTALS) | {"models": [_summed(list(copies), _MODEL_TOTALS) for copies in models]}
    return msgspec.json.encode(merged | {"recent": recent, "replicas": reports})


def merge_metrics(bodies: Mapping[str, bytes]) -> bytes:
    """Every sample, with a `replica` label."""
    families: dict[str, Metric] = {}
    for name, body in bodies.items():
        for family in text_string_to_metric_families(body.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += (each._replace(labels=each.labels | {"replica": name}) for each in family.samples)

    class Merged(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    registry = CollectorRegistry()
    registry.register(Merged())
    return generate_latest(registry)


def _summed(reports: list[Json], names: Iterable[str]) -> Json:
    counted = (name for name in names if reports[0].get(name) is not None)
    return reports[0] | {name: sum(report[name] or 0 for report in reports) for name in counted}


_MERGES = {"/v1/stats": merge_stats, "/metrics": merge_metrics}


def front_app(handle: DeploymentHandle[Any], config: ServerConfig, *, on_loopback: bool, say: Say) -> ASGIApp:
    guarded = guard(_Front(handle, config.max_body_size, say), config, on_loopback=on_loopback)
    return Router(guarded, all_protocols(config, RequestLedger()))


def log_line(message: Message) -> None:
    logger.log(message["level"], "%s", message["text"], extra={"fields": message["fields"]})


class _Front(Dispatcher):
    def __init__(self, handle: DeploymentHandle[Any], max_body_size: int, say: Say) -> None:
        super().__init__(max_body_size)
        self._handle, self._say = handle, say
        self._affinity = Affinity()

    async def respond(self, destination: Destination, request: Request, send: Send) -> Response | None:
        forwarded = {key: request.scope[key] for key in _SCOPE_KEYS if key in request.scope}
        forwarded["headers"] = [each for each in request.scope["headers"] if each[0] not in _SECRET_HEADERS]
        body = await self._intake.read(request)
        with closing(Client(request.receive, send)) as client:
            if destination.access == "control" or (destination.route and destination.route.path in _MERGES):
                return await client.wait_for(self._ask_all(forwarded, body))
            keys, stored = await call(partial(self._clues, request, body), in_thread=len(body) > 4096)
            with self._affinity.ticket(keys, stored) as ticket:
                await client.wait_for(self._relay(forwarded, body, ticket, send))
        return None

    def _clues(self, request: Request, data: bytes) -> tuple[list[bytes], str | None]:
        body = {}
        with suppress(RequestError):  # the replica says what is wrong with it
            body = parse_object(decompress(data, self._intake.limit) if is_compressed(request.headers) else data)
        named = _RESPONSE_ID.search(f"{request.scope['path']} {body.get('previous_response_id')}")
        return fingerprints(body), named[0] if named else None

    async def _relay(self, scope: Scope, body: bytes, ticket: Ticket, send: Send) -> None:
        """A replica that dies before it has begun to answer is replaced by another."""
        begun = False
        stores = scope["method"] == "POST" and scope["path"].startswith("/v1/responses")
        for _ in range(_ATTEMPTS):
            answers: Any = self._handle.options(stream=True, method_name="answer").remote(scope, body, ticket)
            try:
                replica = await self._acceptance(answers, scope["path"])
                self._affinity.accepted(ticket, replica)
                async for messages in answers:
                    for message in messages:
                        if message["type"] == "log":
                            self._say(message | {"fields": message["fields"] | {"replica": replica}})
                            continue
                        if not begun:
                            message["headers"] = _own_headers(message, replica)
                        elif stores and (found := _RESPONSE_ID.search(message["body"].decode(errors="ignore"))):
                            self._affinity.stored(found[0], replica)
                            stores = False
                        begun = True
                        await send(message)
                return
            except _LOST as error:
                logger.warning("replica %s failed: %s", ticket.replica, type(error).__name__)
                if begun:
                    return  # with the body unfinished, which drops the connection
                ticket.shunned.add(ticket.replica or "")
            finally:
                answers.cancel()
        raise EngineError(f"{_ATTEMPTS} replicas in turn failed to answer; try again")

    async def _acceptance(self, answers: AsyncIterator[list[Message]], path: str) -> str:
        try:
            async with asyncio.timeout(_HEALTH_PATIENCE_SECONDS if path == "/health" else _PATIENCE_SECONDS):
                return str((await anext(answers))[0]["name"])
        except TimeoutError:
            raise EngineError("no replica is ready; try again") from None

    async def _ask_all(self, scope: Scope, body: bytes) -> Response:
        """The first refusal, or else the merged answers, or else any one."""
        try:
            results = await self._handle.broadcast("answer_whole", scope, body).results_async(return_exceptions=True)
        except (*_LOST, RuntimeError):
            results = []
        answers = {each[0]["name"]: each for each in results if isinstance(each, list)}
        if not answers:
            raise EngineError("no replica is ready; try again")
        starts = {name: next(m for m in each if "status" in m) for name, each in answers.items()}
        bodies = {name: b"".join(m.get("body", b"") for m in each) for name, each in answers.items()}
        worst = max(starts, key=lambda name: starts[name]["status"])
        status, kind = starts[worst]["status"], dict(starts[worst]["headers"])[b"content-type"].decode()
        merge = _MERGES.get(scope["path"].rstrip("/")) if status == 200 else None
        return Response(merge(bodies) if merge else bodies[worst], status, {"content-type": kind})


def _own_headers(start: Message, replica: str) -> list[tuple[bytes, bytes]]:
    """Without those that the front adds itself."""
    kept = [each for each in start["headers"] if not each[0].endswith(b"-request-id")]
    return [*kept, (b"x-stoker-replica", replica.encode())]
