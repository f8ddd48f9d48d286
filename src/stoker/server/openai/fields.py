"""The request fields that chat and text completions share."""

import dataclasses
from typing import Any

import msgspec

from stoker.engine.request import SamplingParams
from stoker.errors import RequestError


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(msgspec.Struct, kw_only=True):
    """Only types are checked here. Ranges are the engine's to check, and an absent field takes its default."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    max_completion_tokens: int | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    def sampling(self, **overrides: Any) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported, unless it equals n", "best_of", "unsupported_parameter")
        values = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(SamplingParams)}
        values |= overrides
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})

    def renamed(self) -> dict[str, str]:
        """The fields that this request sent under another name than the engine's."""
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
