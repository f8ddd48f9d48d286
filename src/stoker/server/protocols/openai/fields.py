"""The request fields that chat and text completions share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stoker.engine.request import CONSTRAINTS, SamplingParams
from stoker.server.http.known import Fields
from stoker.server.protocols.openai.constraints import RESPONSE_FORMAT, ConstraintFields
from stoker.server.protocols.openai.unsupported import INSTEAD, UNSUPPORTED


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(ConstraintFields, kw_only=True):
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
    thinking_budget: int | None = None
    stop_on_loop: bool | None = None
    penalty_window: int | None = None

    def sampling(self, **overrides: Any) -> SamplingParams:
        names = (field.name for field in dataclasses.fields(SamplingParams) if field.name not in CONSTRAINTS)
        values = {name: getattr(self, name) for name in names} | overrides
        values |= {each.name: each.value for each in self.constraints()}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        for name in ("max_tokens", "seed"):
            if values[name] == -1:  # no limit, and a random seed, as in llama.cpp and Ollama
                del values[name]
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})

    def renamed(self) -> dict[str, str]:
        """The fields that this request sent under another name than the engine's."""
        names = {each.name: each.sent_as for each in self.constraints()}
        return names if self.max_completion_tokens is None else names | {"max_tokens": "max_completion_tokens"}


def generation_fields(
    *structs: type[msgspec.Struct],
    honoured: str = "",
    harmless: str = "",
    refused: Sequence[str] = (),
    noted: Mapping[str, str] | None = None,
    inner: Mapping[str, Fields] | None = None,
) -> Fields:
    """A route's own fields, with those that all of these routes share."""
    return Fields(
        *structs,
        honoured=honoured,
        harmless=f"{harmless} user metadata store service_tier safety_identifier prompt_cache_key"
        " prompt_cache_retention priority request_id cache_prompt id_slot timings_per_token keep_alive",
        refused=dict.fromkeys(refused, ("none", "auto")) | UNSUPPORTED,
        instead=INSTEAD,
        noted=noted,
        whole=None,
        response_format=RESPONSE_FORMAT,
        stream_options=Fields(StreamOptions, harmless="include_obfuscation"),
        prompt_cache_options=Fields(harmless="mode ttl comparison_response_id", refused={"prewarm": ()}),
        **inner or {},
    )
