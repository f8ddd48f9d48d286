"""The bodies of `/completion` and `/infill`."""

from typing import Any, ClassVar

import msgspec

from stoker.engine.request import SamplingParams
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.known import Fields
from stoker.server.protocols.openai.fields import RESPONSE_FORMAT, GenerationRequest, unsupported_beyond

WIRE_NAMES = {
    "max_tokens": "n_predict",
    "logprobs": "n_probs",
    "repetition_penalty": "repeat_penalty",
    "penalty_window": "repeat_last_n",
    "suffix": "model",
}
_WINDOW = 64  # llama.cpp's default
_BANNED = -100.0


class LlamaRequest(GenerationRequest, kw_only=True):
    n_predict: int | None = None
    n_probs: int = 0
    n_cmpl: int = 1
    n_indent: int = 0
    t_max_predict_ms: float = 0
    repeat_penalty: float | None = None
    repeat_last_n: int = _WINDOW
    logit_bias: list[tuple[int | str, float | bool]] | dict[str, float | bool] | None = None  # type: ignore[assignment]
    samplers: list[str] | str = ""
    return_tokens: bool = False
    response_fields: list[str] = msgspec.field(default_factory=list)
    logprobs: ClassVar[None] = None  # not a field here

    def params(self, model: Model) -> SamplingParams:
        for name in ("n", "n_cmpl", "best_of"):
            if getattr(self, name) not in (None, 1):
                raise RequestError(f"{name} is not supported here; use /v1/completions", name, "unsupported_parameter")
        # llama.cpp's `infill` sampler keeps little but the likeliest token.
        greedy = "infill" in self.samplers if self.temperature is None else self.temperature < 0
        window = model.engine.max_model_len if self.repeat_last_n < 0 else self.repeat_last_n
        own: dict[str, Any] = {
            "max_tokens": self.n_predict,
            "logprobs": self.n_probs or None,
            "repetition_penalty": self.repeat_penalty,
            "penalty_window": window if self.penalty_window is None else None,
            "temperature": 0.0 if greedy else None,
        }
        return self.sampling(logit_bias=self._bias(model), **{k: v for k, v in own.items() if v is not None})

    def _bias(self, model: Model) -> dict[int, float]:
        """A text stands for all of its tokens, and false forbids them."""
        given = self.logit_bias or []
        if isinstance(given, dict):
            given = [(int(key) if key.isdecimal() and len(key) < 10 else key, bias) for key, bias in given.items()]
        return {
            token: _BANNED if bias is False else float(bias)
            for key, bias in given
            for token in (model.tokenize(key, add_special_tokens=False) if isinstance(key, str) else [key])
        }


class CompletionRequest(LlamaRequest, kw_only=True):
    prompt: str | list[Any]


class _File(msgspec.Struct):
    text: str
    filename: str = "tmp"


class InfillRequest(LlamaRequest, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = msgspec.field(default_factory=list)
    prompt: str = ""


def fields_of(request: type[LlamaRequest]) -> Fields:
    return Fields(
        request,
        # A prompt is never cut, and the parameters of a sampler that is off change nothing.
        harmless="cache_prompt id_slot slot_id n_keep n_cache_reuse t_max_prompt_ms timings_per_token return_progress"
        " sse_ping_interval keep_alive dynatemp_exponent dry_base dry_allowed_length dry_penalty_last_n"
        " dry_sequence_breakers xtc_threshold mirostat_tau mirostat_eta",
        refused=unsupported_beyond(request)
        | {"post_sampling_probs": (), "prompt_logprobs": (), "image_data": (), "min_keep": (1,)},
        noted={"samplers": "samplers has no effect on their order, but `infill` makes greedy the default"},
        response_format=RESPONSE_FORMAT,
        input_extra=Fields(_File, harmless="time"),
    )
