"""The settings of the HTTP server, and of its replicas on Ray."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from stoker.config.schema import About, Group
from stoker.config.settings import MODEL, Config
from stoker.errors import ConfigError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
# These can suit only one model, so they stay with the first.
FIRST_MODELS = ("revision", "lora", "chat_template", "device_map", "draft", "reward_model", "decisions")

Tables = Mapping[str, Mapping[str, Any]]
"""The settings that a TOML file gives to single models, by the model's name."""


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
    keep_alive: Annotated[
        float | None,
        About(
            "Unload a model that is idle this long; -1 for never, whatever requests say. "
            "Default: 5m, and never for a MODEL that is named.",
            Group.NAMES,
            duration=True,
            metavar="TIME",
        ),
    ] = None

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


@dataclass(frozen=True, kw_only=True)
class ServerConfig(ClusterConfig, ServedConfig):
    """A model's settings, and those of the HTTP server in front of it. With no `model`, it serves the library."""

    model: Annotated[str, MODEL] = ""
    models: Tables = field(default_factory=dict, hash=False, repr=False)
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
        if not self.model:
            self._check_library()
        for name in self.models:  # now, though its model may never be asked for
            try:
                self.for_model(name, name)
            except ConfigError as error:
                raise ConfigError(f'[models."{name}"]: {error}') from None
        names = [self.name, *self.adapters, *(split_name(each)[0] for each in self.extra_model)]
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"the name {name!r} is given to two models; rename one with NAME=PATH")

    @property
    def aliases(self) -> list[tuple[str, str]]:
        """Each pattern, and the name that it stands for."""
        parts = (each.partition("=") for each in self.alias)
        return [(pattern, name if equals else self.name) for pattern, equals, name in parts]

    def each_model(self) -> list[ServedConfig]:
        """Each named model's own settings, with none of the server's."""
        if not self.model:
            return []
        own = {name: value for name in FIRST_MODELS if (value := getattr(self, name))}
        first = self.for_model(self.name, self.model, **own)
        return [first, *(self.for_model(*split_name(each)) for each in self.extra_model)]

    def for_model(self, name: str, source: str, **own: Any) -> ServedConfig:
        """The settings that are for all models, then those of its table in the file, and then `own`."""
        shared = {each.name: getattr(self, each.name) for each in fields(ServedConfig) if each.name not in FIRST_MODELS}
        shared |= {"model": source, "served_model_name": name, "draft": None if self.draft_model else self.draft}
        table = table_of(self.models, name)
        if not table or (name != source and "model" in table):  # NAME=PATH outranks the file
            table = {**table_of(self.models, source), **{key: table[key] for key in table if key != "model"}}
        return ServedConfig(**overlaid(shared, table) | own)

    def _check_library(self) -> None:
        for name in (*FIRST_MODELS, "served_model_name", "extra_model"):
            if getattr(self, name) and (name != "draft" or self.draft_model):
                raise ConfigError(f"{name} needs a model: name one, or give each its settings under [models.NAME]")
        if self.uses_ray or self.tensor_parallel_size > 1:
            raise ConfigError("replicas and tensor parallelism need a model: name one")
        for pattern, name in self.aliases:
            if not pattern or not name:
                raise ConfigError(f"with no model named, an alias must be PATTERN=NAME, not {pattern!r}")


def name_key(name: str) -> str:
    """What the spellings of one model's name share. Ollama's clients ignore case, and add `:latest` and `hf.co/`."""
    return re.sub(r"^(hf|huggingface)\.co/(?=[^/]+/[^/]+$)|:latest$", "", name.lower())


def table_of(tables: Tables, name: str) -> Mapping[str, Any]:
    return next((table for each, table in tables.items() if name_key(each) == name_key(name)), {})


def overlaid(settings: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """A model's table over other settings. Its sampling defaults add to theirs."""
    return {**settings, **table, "sampling": (*settings.get("sampling", ()), *table.get("sampling", ()))}


def check_origins(origins: tuple[str, ...]) -> None:
    for origin in origins:
        if not _ORIGIN.fullmatch(origin.lower()):
            raise ConfigError(f"cors must be * or an origin with no path, such as https://example.com, not {origin!r}")


def split_name(model: str) -> tuple[str, str]:
    """The name and the source in `[NAME=]PATH`."""
    name, equals, source = model.partition("=")
    paths = model, model.rpartition(":")[0]  # as in runs/lr=0.1, which may have a :QUANT
    if not equals or "?" in name or any("=" in each and os.path.exists(os.path.expanduser(each)) for each in paths):
        return model, model
    if not name or not source:
        raise ConfigError(f"a model must be PATH or NAME=PATH, not {model!r}")
    return name, source
