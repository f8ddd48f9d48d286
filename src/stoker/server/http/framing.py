"""The two ways to cut a stream into messages."""

import msgspec

from stoker.server.http.bodies import Json

SSE = "text/event-stream; charset=utf-8"
NDJSON = "application/x-ndjson"
SSE_COMMENT = b": keep-alive\n\n"


def sse(data: Json, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return name + b"data: " + msgspec.json.encode(data) + b"\n\n"


def ndjson(data: Json) -> bytes:
    return msgspec.json.encode(data) + b"\n"
