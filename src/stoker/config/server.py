"""The settings of the HTTP server."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from stoker.config.schema import About
from stoker.config.settings import Config
from stoker.errors import ConfigError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Config):
    """A model's settings, and those of the HTTP server in front of it."""

    host: Annotated[str, About("The address to listen on; 0.0.0.0 for every interface.")] = "127.0.0.1"
    port: Annotated[int, About("The port to listen on; 0 for any free one.", least=0, most=65535)] = 8000
    served_model_name: Annotated[str | None, About("The model's name in the API. Default: MODEL as given.")] = None
    api_key: Annotated[str | None, About("Require this key on every route but /health.")] = field(
        default=None, repr=False
    )
    cors: Annotated[tuple[str, ...], About("A web origin that may call the server, or * for any.")] = ()
    allowed_host: Annotated[tuple[str, ...], About("A further name to accept in the Host header, or * for any.")] = ()
    max_body_size: Annotated[int, About("The largest request body.", least=1, size=True)] = 16 * 2**20

    def __post_init__(self) -> None:
        super().__post_init__()
        for origin in self.cors:
            if not _ORIGIN.fullmatch(origin):
                raise ConfigError(
                    f"cors must be * or an origin with no path, such as https://example.com, not {origin!r}"
                )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model
