"""The request fields that `/api/chat` and `/api/generate` share."""

from contextlib import suppress

import msgspec

from stoker.chat.conversation import Effort
from stoker.chat.reading import read_effort
from stoker.config.schema import parse_duration
from stoker.engine.request import SamplingParams
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, model_named_in, whole
from stoker.server.http.known import Fields
from stoker.server.protocols.openai.fields import UNSUPPORTED

# By the engine's name.
_OPTIONS = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty", "penalty_window": "repeat_last_n"} | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop"),
        *("thinking_budget", "stop_on_loop", "best_of"),
    )
}
WIRE_NAMES = {name: f"options.{option}" for name, option in _OPTIONS.items()} | {
    "json_schema": "format",
    "logprobs": "top_logprobs",
}
_WINDOW = 64  # Ollama's default

OPTIONS = Fields(
    honoured=" ".join(_OPTIONS.values()),
    # The server's flags decide how a model is loaded, and Ollama itself no longer reads penalize_newline.
    harmless="numa num_ctx num_batch num_gpu main_gpu low_vram f16_kv logits_all vocab_only use_mmap use_mlock"
    " embedding_only num_thread draft_num_predict num_keep mirostat_tau mirostat_eta penalize_newline",
    refused={name: neutral for name, neutral in UNSUPPORTED.items() if name != "repeat_penalty"},
)
HARMLESS = "keep_alive truncate shift"  # the dispatcher reads the first, and a prompt that is too long is refused
_FOR_EVER = 100 * 365 * 86400  # Go's clients write that as 292 years


def model_name(body: Json) -> str | None:
    return model_named_in({"model": body.get("model") or body.get("name")})


def keep_alive(body: Json) -> float | None:
    """In seconds. A negative one is for ever."""
    if (given := body.get("keep_alive")) is None:
        return None
    with suppress(ValueError):
        if type(given) in (str, int, float):
            seconds = parse_duration(given) if isinstance(given, str) else given
            return seconds if 0 <= seconds < _FOR_EVER else -1
    raise RequestError(f'keep_alive must be seconds or a time such as "5m", not {given!r:.40}', "keep_alive")


class OllamaRequest(msgspec.Struct, kw_only=True):
    """The types and ranges of `options` are the engine's to check."""

    stream: bool = True
    format: str | Json = ""
    options: Json = {}
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def sampling(self, model: Model) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        given = ((name, self.options.get(option)) for name, option in _OPTIONS.items())
        values: Json = {name: whole(value) for name, value in given if value is not None}
        preset, context = model.preset.params if model.preset else {}, model.engine.max_model_len
        no_limit = context if "max_tokens" in preset else None
        for name, negative in (("max_tokens", no_limit), ("seed", None), ("penalty_window", context)):
            if isinstance(values.get(name), int) and values[name] < 0:
                values[name] = negative
        values.setdefault("penalty_window", preset.get("penalty_window", _WINDOW))
        return SamplingParams(
            **values, json_schema=self._schema(), logprobs=self.top_logprobs if self.logprobs else None
        )

    def thinking(self, model: Model) -> tuple[bool | None, Effort | None]:
        """A conversation's `thinking` and `effort`."""
        thinks, effort = read_effort(self.think, "think") if isinstance(self.think, str) else (self.think, None)
        if thinks and not model.template.reasons:
            raise RequestError(f'"{model.name}" does not support thinking', "think")  # clients match this wording
        return thinks, effort

    def _schema(self) -> Json | None:
        if not isinstance(self.format, str):
            return self.format
        if self.format not in ("", "json"):
            raise RequestError(f'format must be "json" or a JSON Schema, not {self.format!r:.40}', "format")
        return {"type": "object"} if self.format else None
