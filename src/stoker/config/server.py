"""The settings of the HTTP server, and of its replicas on Ray."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from stoker.config.schema import About, Group
from stoker.config.settings import Config
from stoker.errors import ConfigError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
# These can suit only one model, so they stay with the first.
_FIRST_MODELS = ("revision", "lora", "chat_template", "device_map", "draft", "reward_model", "decisions")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    replicas: Annotated[
        int | None, About("Serve from this many copies of the model, on Ray.", Group.REPLICAS, least=1)
    ] = None
    max_replicas: Annotated[
        int | None, About("Add replicas under load, up to this many. Default: add none.", Group.REPLICAS, least=1)
    ] = None
    replica_load: Annotated[
        int, About("The requests in flight for each replica that scaling aims at.", Group.REPLICAS, least=1)
    ] = 8
    ray_address: Annotated[
        str | None,
        About(
            "The Ray cluster for replicas: HOST:PORT, or auto. Default: a private one on this machine.", Group.REPLICAS
        ),
    ] = None

    @property
    def uses_ray(self) -> bool:
        return bool(self.replicas or self.max_replicas or self.ray_address)

    @property
    def replica_range(self) -> tuple[int, int]:
        fewest = self.replicas or 1
        return fewest, self.max_replicas or fewest

    def check_replicas(self) -> None:
        fewest, most = self.replica_range
        if most < fewest:
            raise ConfigError(f"max_replicas is {most}, which is fewer than the {fewest} replicas asked for")


@dataclass(frozen=True, kw_only=True)
class ServedConfig(Config):
    """The settings of one of a server's models."""

    served_model_name: Annotated[
        str | None, About("The model's name in the API. Default: MODEL as given.", Group.NAMES)
    ] = None

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


@dataclass(frozen=True, kw_only=True)
class ServerConfig(ClusterConfig, ServedConfig):
    """A model's settings, and those of the HTTP server in front of it."""

    host: Annotated[str, About("The address to listen on; 0.0.0.0 for every interface.", Group.ACCESS)] = "127.0.0.1"
    port: Annotated[int, About("The port to listen on; 0 for any free one.", Group.ACCESS, least=0, most=65535)] = 8000
    extra_model: Annotated[
        tuple[str, ...],
        About("A further model, loaded when it is asked for. NAME= is optional.", Group.NAMES, pairs=True),
    ] = ()
    alias: Annotated[
        tuple[str, ...],
        About(
            "PATTERN or PATTERN=NAME: answer for names such as 'claude-*' with the first model, or with NAME.",
            Group.NAMES,
        ),
    ] = ()
    memory_budget: Annotated[
        int | None,
        About(
            "The most that loaded models and their caches may take. Default: 90% of free memory.",
            Group.NAMES,
            least=1,
            size=True,
        ),
    ] = None
    api_key: Annotated[str | None, About("Require this key on every route but /health and the page.", Group.ACCESS)] = (
        field(default=None, repr=False)
    )
    cors: Annotated[tuple[str, ...], About("A web origin that may call the server, or * for any.", Group.ACCESS)] = ()
    allowed_host: Annotated[
        tuple[str, ...], About("A further name to accept in the Host header, or * for any.", Group.ACCESS)
    ] = ()
    max_body_size: Annotated[int, About("The largest request body.", Group.ACCESS, least=1, size=True)] = 16 * 2**20
    max_requests: Annotated[
        int,
        About(
            "The most requests that a model may have running or queued. Further ones get a 429.",
            Group.REQUESTS,
            least=1,
        ),
    ] = 1024
    response_store_size: Annotated[
        int,
        About(
            "The memory for responses that previous_response_id may name; 0 keeps none.",
            Group.REQUESTS,
            least=0,
            size=True,
        ),
    ] = 64 * 2**20
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning"],
        About("The field of a chat completion that holds its reasoning.", Group.REQUESTS),
    ] = "reasoning_content"
    log_format: Annotated[Literal["text", "json"], About("The form of the lines on stderr.", Group.REQUESTS)] = "text"
    log_requests: Annotated[bool, About("Log a line for each request to a model.", Group.REQUESTS)] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_replicas()
        check_origins(self.cors)
        names = [self.name, *self.adapters, *(_named(each)[0] for each in self.extra_model)]
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"the name {name!r} is given to two models; rename one with NAME=PATH")

    @property
    def aliases(self) -> list[tuple[str, str]]:
        """Each pattern, and the name that it stands for."""
        parts = (each.partition("=") for each in self.alias)
        return [(pattern, name if equals else self.name) for pattern, equals, name in parts]

    def each_model(self) -> list[ServedConfig]:
        """Each model's own settings, with none of the server's."""
        first = {each.name: getattr(self, each.name) for each in fields(ServedConfig)}
        shared = {name: value for name, value in first.items() if name not in _FIRST_MODELS}
        shared["draft"] = self.draft if self.draft == "ngram" else None
        others = (shared | {"served_model_name": name, "model": path} for name, path in map(_named, self.extra_model))
        return [ServedConfig(**each) for each in (first, *others)]


def check_origins(origins: tuple[str, ...]) -> None:
    for origin in origins:
        if not _ORIGIN.fullmatch(origin.lower()):
            raise ConfigError(f"cors must be * or an origin with no path, such as https://example.com, not {origin!r}")


def _named(model: str) -> tuple[str, str]:
    name, equals, source = model.partition("=")
    if not equals or os.path.exists(os.path.expanduser(model)):  # as in runs/lr=0.1
        return model, model
    if not name or not source:
        raise ConfigError(f"extra_model must be PATH or NAME=PATH, not {model!r}")
    return name, source
