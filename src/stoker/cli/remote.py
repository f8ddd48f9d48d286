"""A running server, as a command reaches it. Every failure is a one-line StokerError."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import ConfigError, StokerError

DEFAULT_URL = "http://127.0.0.1:8000"
_PATIENCE_SECONDS = 30


class UnreachableError(StokerError):
    """Nothing answered."""


class Remote:
    """Uses no proxy and follows no redirect, so the key goes only to `url`, which may end in /v1."""

    def __init__(self, url: str, key: str | None, key_hint: str = "its API key; see --api-key") -> None:
        self._key_hint = key_hint
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})

    def get(self, path: str) -> Any:
        return self._call("GET", path, None, _PATIENCE_SECONDS)

    def get_text(self, path: str) -> str:
        return str(self._call("GET", path, None, _PATIENCE_SECONDS, bytes.decode))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Waits as long as it takes, since a load may."""
        return self._call("POST", path, json.dumps(body), None)

    def _call(
        self,
        method: str,
        path: str,
        body: str | None,
        patience: float | None,
        read: Callable[[bytes], Any] = json.loads,
    ) -> Any:
        from http.client import HTTPConnection, HTTPException, HTTPSConnection  # `--help` does without ssl

        try:
            parts = urlsplit(self.url)
            kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
            connection = kind(parts.netloc, timeout=patience)
        except (KeyError, ValueError, HTTPException):
            raise ConfigError(f"--url must be like {DEFAULT_URL}, not {self.url!r}") from None
        try:
            with closing(connection):
                connection.request(method, parts.path + path, body, self._headers)
                response = connection.getresponse()
                status, data = response.status, response.read()
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise UnreachableError(f"cannot reach a server at {self.url}: {cause}; see --url") from None
        except ValueError:  # its message would quote the key
            raise ConfigError("--url or --api-key has a character that HTTP cannot carry") from None
        if status == 401:
            raise StokerError(f"{self.url} needs {self._key_hint}")
        try:
            if status == 200:
                return read(data)
            message = json.loads(data)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} does not answer as stoker does (HTTP {status}); see --url"
        raise StokerError(message)
