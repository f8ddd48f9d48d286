"""One record and one log line for each request to a model or refusal."""

import logging
import time
from dataclasses import asdict
from typing import Any, cast
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.server.ledger import CLIENT_LEFT, Record, RequestLedger
from stoker.server.protocol import ModelRoute
from stoker.server.routing import destination_of

logger = logging.getLogger("stoker")

_SCOPE_KEY = "stoker.record"


def record_of(scope: Scope) -> Record:
    return cast(Record, scope[_SCOPE_KEY])


def recorded(app: ASGIApp, ledger: RequestLedger, *, logged: bool) -> ASGIApp:
    async def recorded_app(scope: Scope, receive: Receive, send: Send) -> None:
        route, began = destination_of(scope).route, time.monotonic()
        path = quote(scope["path"][:100], errors="replace")  # a client must not be able to start a line of the log
        record = Record(time=time.time(), method=scope["method"], path=path, route=route.path if route else None)
        scope[_SCOPE_KEY] = record

        async def watched_send(message: Message) -> None:
            if "status" in message:
                record.status = message["status"]
            await send(message)

        try:
            await app(scope, receive, watched_send)
        except Exception:
            record.status = 500
            raise
        finally:
            if isinstance(route, ModelRoute) or record.status >= 400:
                record.seconds = time.monotonic() - began
                ledger.add(record)
                if logged:
                    logger.info("%s", _line(record), extra={"fields": as_json(record)})

    return recorded_app


def as_json(record: Record) -> dict[str, Any]:
    fields = asdict(record)
    work = fields.pop("work")
    return fields | (work or {})


def _line(record: Record) -> str:
    parts = [record.model] if record.model else []
    if record.load_seconds:
        parts.append(f"load {record.load_seconds:.2f} s")
    if work := record.work:
        if work.queued_seconds >= 0.01:
            parts.append(f"queue {work.queued_seconds:.2f} s")
        speed = f", {work.decode_tokens_per_second:.1f} tokens/s" if work.decode_tokens_per_second else ""
        parts.append(f"prefill {work.prompt_tokens} ({work.cached_tokens} cached) in {work.prefill_seconds:.2f} s")
        parts.append(f"decode {work.generated_tokens} in {work.decode_seconds:.2f} s{speed}")
        if work.finish_reason:
            parts.append(work.finish_reason)
    if record.status == CLIENT_LEFT:
        parts.append("the client left")
    return " | ".join([f"{record.method} {record.path} {record.status} in {record.seconds:.2f} s", *parts])
