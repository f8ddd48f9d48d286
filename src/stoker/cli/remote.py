"""A running server, as a command reaches it. Every failure is a one-line StokerError."""

import json
from collections.abc import Callable
from typing import Any

from stoker.errors import ConfigError, StokerError

DEFAULT_URL = "http://127.0.0.1:8000"
_PATIENCE_SECONDS = 30


class UnreachableError(StokerError):
    """Nothing answered."""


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

    def _call(self, path: str, body: object, patience: float | None, read: Callable[[bytes], Any] = json.loads) -> Any:
        from httpx2 import HTTPError, InvalidURL  # `--help` does without

        from stoker.system.http import cause_of, client, server_url

        if not (url := server_url(self.url)):
            raise ConfigError(f"--url must be like {DEFAULT_URL}, not {self.url!r}")
        try:
            with client(url, self._key, seconds=patience) as http:
                content = None if body is None else json.dumps(body)
                headers = {"content-type": "application/json"}
                response = http.request("POST" if content else "GET", path, content=content, headers=headers)
        except HTTPError as error:
            raise UnreachableError(f"cannot reach a server at {self.url}: {cause_of(error)}; see --url") from None
        except InvalidURL:
            raise ConfigError(f"{path!r} has a character that HTTP cannot carry") from None
        status, data = response.status_code, response.content
        if status == 401:
            raise StokerError(f"{self.url} needs {self._key_hint}")
        try:
            if status == 200:
                return read(data)
            message = json.loads(data)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} does not answer as stoker does (HTTP {status}); see --url"
        raise StokerError(message)
