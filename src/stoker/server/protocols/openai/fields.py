"""The request fields that chat and text completions share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from stoker.engine.request import CONSTRAINTS, SamplingParams
from stoker.errors import RequestError
from stoker.server.http.bodies import Json, parse_object
from stoker.server.http.known import Fields

_ANY_OBJECT = {"type": "object"}
# Each with the values, beyond null, false and the empty ones, at which it changes nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM and SGLang
    "allowed_token_ids": (),
    "bad_words": (),
    "chat_template": (),
    "documents": (),
    "include_stop_str_in_output": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "lora_path": (),
    "no_stop_trim": (),
    "prompt_embeds": (),
    "return_token_ids": (),
    "return_tokens_as_token_ids": (),
    "stop_regex": (),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    # llama.cpp and transformers
    "dry_multiplier": (),
    "dynatemp_range": (),
    "lora": (),
    "max_new_tokens": (),
    "mirostat": (),
    "n_predict": (-1,),
    "n_probs": (),
    "no_repeat_ngram_size": (),
    "num_beams": (1,),
    "repeat_penalty": (1,),
    "tfs_z": (1,),
    "top_a": (),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (),
}
INSTEAD = {
    "chat_template": "--chat-template",
    "documents": "chat_template_kwargs",
    "function_call": "tool_choice",
    "functions": "tools",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty",
}


class Constraint(NamedTuple):
    """`name` is the field of `SamplingParams`, and `sent_as` the request's."""

    name: str
    sent_as: str
    value: Any


class _NamedSchema(msgspec.Struct):
    schema: Json | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None  # llama.cpp's place for it

    def asked_schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema is None and self.schema is None:
            raise RequestError("response_format.json_schema is required", "response_format.json_schema")
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            field = "response_format.json_schema.schema"
            raise RequestError(f"{field} is required, and must hold the schema", field)
        return None if self.type == "text" else _ANY_OBJECT if schema is None else schema


RESPONSE_FORMAT = Fields(_ResponseFormat, json_schema=Fields(_NamedSchema, harmless="name description strict"))


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class ConstraintFields(msgspec.Struct, kw_only=True):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = msgspec.field(default_factory=_StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def constraints(self) -> list[Constraint]:
        """At most one."""
        nested = self.structured_outputs
        fields = [
            ("json_schema", "response_format", self.response_format and self.response_format.asked_schema()),
            ("json_schema", "structured_outputs.json", nested.json),
            ("json_schema", "structured_outputs.json_object", _ANY_OBJECT if nested.json_object else None),
            ("json_schema", "guided_json", self.guided_json),
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "structured_outputs.regex", nested.regex),
            ("regex", "guided_regex", self.guided_regex),
            ("regex", "regex", self.regex),
            ("choices", "structured_outputs.choice", nested.choice),
            ("choices", "guided_choice", self.guided_choice),
            ("choices", "choices", self.choices),
            ("grammar", "structured_outputs.grammar", nested.grammar),
            ("grammar", "guided_grammar", self.guided_grammar),
            ("grammar", "grammar", self.grammar),
            ("grammar", "ebnf", self.ebnf),
        ]
        given = [Constraint(*each) for each in fields if each[2] not in (None, "")]
        if len(given) > 1:
            raise RequestError(f"{given[0].sent_as} and {given[1].sent_as} cannot be used together", given[1].sent_as)
        return [_with_schema_read(each) for each in given]


def _with_schema_read(constraint: Constraint) -> Constraint:
    if constraint.name != "json_schema" or not isinstance(constraint.value, str):
        return constraint
    try:
        return constraint._replace(value=parse_object(constraint.value.encode(), constraint.sent_as))
    except RequestError as error:
        raise RequestError(str(error), constraint.sent_as) from None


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


def unsupported_beyond(*structs: type[msgspec.Struct]) -> dict[str, tuple[object, ...]]:
    own = {name for each in structs for name in each.__struct_fields__}
    return {name: neutral for name, neutral in UNSUPPORTED.items() if name not in own}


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
        refused=dict.fromkeys(refused, ("none", "auto")) | unsupported_beyond(*structs),
        instead=INSTEAD,
        noted=noted,
        whole=None,
        response_format=RESPONSE_FORMAT,
        stream_options=Fields(StreamOptions, harmless="include_obfuscation"),
        prompt_cache_options=Fields(harmless="mode ttl comparison_response_id", refused={"prewarm": ()}),
        **inner or {},
    )
