"""Request bodies that are not plain JSON."""

import sys
from collections.abc import Mapping
from io import BytesIO

from stoker.errors import RequestError
from stoker.server.http.errors import HttpError


def is_compressed(headers: Mapping[str, str]) -> bool:
    """Raises for a body that cannot be read."""
    if headers.get("content-type", "").lower().startswith("multipart/"):
        raise RequestError("a multipart body, as with assets, is not supported; send JSON", code="api_usage_error")
    if (encoding := headers.get("content-encoding", "").strip().lower()) in ("gzip", "deflate", "br"):
        raise HttpError(415, f"Content-Encoding {encoding} is not supported; send the body as it is, or with zstd")
    return encoding == "zstd"


def decompress(data: bytes, limit: int) -> bytes:
    """Stops at `limit` bytes, whatever size the frames declare."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.ZstdFile(BytesIO(data)) as file:
            decoded = file.read(limit + 1)
    except (zstd.ZstdError, EOFError) as error:
        raise RequestError(f"the body is not valid zstd: {error}") from None
    if len(decoded) > limit:
        message = f"the decompressed body is over the limit of {limit} bytes (--max-body-size)"
        raise HttpError(413, message, code="request_too_large")
    return decoded
