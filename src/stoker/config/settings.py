"""Every setting, declared once. Each field is also a flag, a `STOKER_*` variable and a TOML key."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from stoker.config.schema import About, settings_of
from stoker.errors import ConfigError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one loaded model."""

    model: Annotated[str, About("A hub id, a folder of safetensors, a GGUF file, or REPO:QUANT.")]
    revision: Annotated[str | None, About("The hub branch, tag or commit.")] = None
    hf_token: Annotated[str | None, About("A hub token, for gated and private models.")] = field(
        default=None, repr=False
    )
    offline: Annotated[bool, About("Use only files that are already downloaded.")] = False
    quant: Annotated[
        str | None,
        About(
            "Quantise while loading: q8_0, q6_k, q5_k, q4_k, q4_0 or nvfp4. Default: as stored.", other_flags=("--isq",)
        ),
    ] = None
    lora: Annotated[
        tuple[str, ...], About("A PEFT adapter's folder or hub id, for requests that ask for NAME.", pairs=True)
    ] = ()
    chat_template: Annotated[str | None, About("A Jinja file to use in place of the model's chat template.")] = None
    threads: Annotated[int | None, About("Compute threads. Default: the physical cores allowed.", least=1)] = None
    max_model_len: Annotated[
        int | None, About("The context, in tokens. Default: the model's own, as far as memory allows.", least=2)
    ] = None
    max_num_seqs: Annotated[int, About("The most sequences that run at once.", least=1)] = 64
    max_num_batched_tokens: Annotated[int, About("The most tokens in one step.", least=1)] = 512
    kv_cache_dtype: Annotated[Literal["f16", "f32"], About("The type of cached keys and values.")] = "f16"
    kv_cache_memory: Annotated[
        int | None,
        About("The most the KV cache may take, such as 2GiB. Default: from free memory.", least=1, size=True),
    ] = None
    prefix_cache: Annotated[bool, About("Reuse the work done for earlier prompts that begin alike.")] = True
    prefix_cache_memory: Annotated[
        int | None,
        About("The budget for idle prefixes. Default: an eighth of the KV cache's, at most 2GiB.", least=0, size=True),
    ] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        About("Report logprobs before or after penalties, temperature and truncation."),
    ] = "raw_logprobs"
    max_logprobs: Annotated[int, About("The most alternatives a request may ask for at each token.", least=0)] = 128

    def __post_init__(self) -> None:
        for setting in settings_of(type(self)):
            setting.check(getattr(self, setting.name))
        taken = {self.name}
        for pair in self.lora:
            name, _, source = pair.partition("=")
            if not name or not source:
                raise ConfigError(f"lora must be NAME=PATH, not {pair!r}")
            if name in taken:
                raise ConfigError(f"lora: the name {name!r} is taken, by the model or by another adapter")
            taken.add(name)

    @property
    def name(self) -> str:
        """What requests call the model."""
        return self.model

    @property
    def adapters(self) -> dict[str, str]:
        """Each `lora`'s folder or hub id, by name."""
        return dict(pair.split("=", 1) for pair in self.lora)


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
