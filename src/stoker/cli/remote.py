"""A running server, as a command reaches it. Every failure is a one-line StokerError."""

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from stoker.errors import ConfigError, RequestError, StokerError

if TYPE_CHECKING:
    from httpx2 import Response

DEFAULT_URL = "http://127.0.0.1:8000"
_PATIENCE_SECONDS = 30


class UnreachableError(StokerError):
    """Nothing answered."""


class RefusedError(RequestError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message, code=code)
        self.status = status


class Remote:
    """`url` may end in /v1."""

    def __init__(self, url: str, key: str | None, key_hint: str = "its API key; see --api-key") -> None:
        self._key, self._key_hint = key, key_hint
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    def get(self, path: str) -> Any:
        return self._call(path, None, _PATIENCE_SECONDS)

    def get_text(self, path: str) -> str:
        return str(self._call(path, None, _PATIENCE_SECONDS, bytes.decode))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Waits as long as it takes, since a load may."""
        return self._call(path, body, None)

    def library_stats(self) -> Any:
        """None unless it serves the library. A fleet's gateway has no such figures."""
        with suppress(StokerError):
            if isinstance(stats := self.get("/v1/stats"), dict) and stats.get("library"):
                return stats
        return None

    def events(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Those of a streamed answer. Closing it stops the request."""
        with self._asking(path, body, None) as response:
            # Not by lines of text, which end at other characters too.
            pending = b""
            for piece in response.iter_bytes():
                *lines, pending = (pending + piece).split(b"\n")
                for line in (each.removeprefix(b"data: ") for each in lines if each.startswith(b"data: ")):
                    if line == b"[DONE]":
                        return
                    if "error" in (event := json.loads(line)):
                        raise StokerError(event["error"]["message"])
                    yield event
        raise StokerError(f"{self.url} broke off its answer")

    def _call(self, path: str, body: object, patience: float | None, read: Callable[[bytes], Any] = json.loads) -> Any:
        with self._asking(path, body, patience) as response:
            try:
                return read(response.read())
            except ValueError:
                raise self._stranger(200) from None

    @contextmanager
    def _asking(self, path: str, body: object, patience: float | None) -> Iterator["Response"]:
        from httpx2 import HTTPError, InvalidURL  # `--help` does without

        from stoker.system.http import cause_of, client, server_url

        if not (url := server_url(self.url)):
            raise ConfigError(f"--url must be like {DEFAULT_URL}, not {self.url!r}")
        content, headers = None if body is None else json.dumps(body), {"content-type": "application/json"}
        try:
            with (
                client(url, self._key, seconds=patience) as http,
                http.stream("POST" if content else "GET", path, content=content, headers=headers) as response,
            ):
                if response.status_code != 200:
                    raise self._refusal(response.status_code, response.read())
                yield response
        except HTTPError as error:
            raise UnreachableError(f"cannot reach a server at {self.url}: {cause_of(error)}; see --url") from None
        except InvalidURL:
            raise ConfigError(f"{path!r} has a character that HTTP cannot carry") from None

    def _refusal(self, status: int, data: bytes) -> StokerError:
        if status == 401:
            return StokerError(f"{self.url} needs {self._key_hint}")
        try:
            error = json.loads(data)["error"]
            return RefusedError(error["message"], status, error.get("code"))
        except (ValueError, KeyError, TypeError):
            return self._stranger(status)

    def _stranger(self, status: int) -> StokerError:
        return StokerError(f"{self.url} does not answer as stoker does (HTTP {status}); see --url")
