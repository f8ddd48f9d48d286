"""Every check on a request, made before it reaches the engine's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar import Grammars, Rules
from stoker.engine.request import CONSTRAINTS, Request, SamplingParams
from stoker.errors import RequestError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_LARGEST = 2**63 - 1
# name: (kind, least, most, whether the least itself is refused)
_RANGES: Mapping[str, tuple[type, float, float, bool]] = {
    "max_tokens": (Integral, 0, _LARGEST, False),
    "min_tokens": (Integral, 0, _LARGEST, False),
    "n": (Integral, 1, MAX_CHOICES, False),
    "temperature": (Real, 0, 1000, False),
    "top_k": (Integral, -1, _LARGEST, False),
    "top_p": (Real, 0, 1, False),
    "min_p": (Real, 0, 1, False),
    "presence_penalty": (Real, -2, 2, False),
    "frequency_penalty": (Real, -2, 2, False),
    "repetition_penalty": (Real, 0, 1000, True),
    "thinking_budget": (Integral, 0, _LARGEST, False),
    "seed": (Integral, -(2**63), 2**64 - 1, False),
}


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int
    max_logprobs: int
    adapters: int = 0


class Checker:
    """Raises RequestError for a request that cannot run. It can be pickled, for use in another process."""

    def __init__(self, limits: Limits, tokenizer: Tokenizer) -> None:
        self._limits, self._tokenizer = limits, tokenizer
        self._grammars = Grammars(tokenizer, limits.vocab_size)

    def __reduce__(self) -> tuple[type["Checker"], tuple[Limits, Tokenizer]]:
        return Checker, (self._limits, self._tokenizer)

    def __call__(self, request: Request) -> Rules | None:
        check_request(request, self._limits)
        return self._grammars.compile(request)


def check_request(request: Request, limits: Limits) -> None:
    prompt, params = request.prompt, request.params
    check_params(params, limits)
    if not len(prompt):
        raise RequestError("the prompt is empty", "prompt")
    longest = limits.max_model_len - (params.max_tokens != 0)
    if len(prompt) > longest:
        why = (
            ""
            if len(prompt) > limits.max_model_len
            else f", as the context of {limits.max_model_len} must hold a reply"
        )
        shown = longest if why else limits.max_model_len
        raise RequestError(
            f"prompt is too long: {len(prompt)} tokens > {shown}{why}", "prompt", "context_length_exceeded"
        )
    _check_tokens("prompt", prompt, limits)
    _check_number("adapter", request.adapter, Integral, -1, limits.adapters - 1, False)
    for mark in request.marks:
        _check_number("marks", mark, Integral, 0, len(prompt), False)
    if request.reasoning and not request.reasoning.end.strip():
        raise RequestError("reasoning needs a closing marker", "reasoning")
    room = limits.max_model_len - len(prompt)
    if params.min_tokens > (most := room if params.max_tokens is None else min(room, params.max_tokens)):
        raise RequestError(f"min_tokens is {params.min_tokens}, but at most {most} can be generated", "min_tokens")


def check_params(params: SamplingParams, limits: Limits) -> None:
    alternatives = (Integral, 0, limits.max_logprobs, False)
    for name, bounds in {**_RANGES, "logprobs": alternatives, "prompt_logprobs": alternatives}.items():
        value = getattr(params, name)
        if value is not None or getattr(SamplingParams, name) is not None:
            _check_number(name, value, *bounds)
    for name in ("ignore_eos", "skip_special_tokens", "stop_on_loop"):
        if not isinstance(getattr(params, name), bool):
            raise RequestError(f"{name} must be true or false", name)
    _check_constraint(params)

    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
        raise RequestError("stop must be a string or a list of strings", "stop")
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"stop takes at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters", "stop")
    if not isinstance(params.stop_token_ids, Sequence):
        raise RequestError("stop_token_ids must be a list of token ids", "stop_token_ids")
    _check_tokens("stop_token_ids", params.stop_token_ids, limits)
    if params.logit_bias is not None:
        if not isinstance(params.logit_bias, Mapping):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        _check_tokens("logit_bias", list(params.logit_bias), limits)
        for bias in params.logit_bias.values():
            _check_number("logit_bias", bias, Real, -100, 100, False)


def _check_constraint(params: SamplingParams) -> None:
    given = [name for name in CONSTRAINTS if getattr(params, name) is not None]
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} cannot be used together", given[1])
    if given and params.min_tokens:
        raise RequestError(
            f"min_tokens cannot be used with {given[0]}, which decides where the reply ends", "min_tokens"
        )
    if not isinstance(params.json_schema, Mapping | None):
        raise RequestError("json_schema must be an object", "json_schema")
    for name in ("regex", "grammar"):
        if not isinstance(getattr(params, name), str | None):
            raise RequestError(f"{name} must be a string", name)
    choices = params.choices
    if choices is not None and not (
        isinstance(choices, list | tuple) and choices and all(isinstance(choice, str) for choice in choices)
    ):
        raise RequestError("choices must be a list of one or more strings", "choices")


def _check_number(name: str, value: float, kind: type, least: float, most: float, above: bool) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, kind)
        or not least <= value <= most
        or (above and value == least)
    ):
        noun = "a whole number" if kind is Integral else "a number"
        bounds = f"of at least {least}" if most == _LARGEST else f"{'over' if above else 'from'} {least} up to {most}"
        raise RequestError(f"{name} must be {noun} {bounds}, not {value!r:.40}", name)


def _check_tokens(name: str, tokens: Sequence[int], limits: Limits) -> None:
    for token in tokens:
        whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not whole or not 0 <= token < limits.vocab_size:
            raise RequestError(
                f"{name} has the token id {token!r:.40}, outside the vocabulary of {limits.vocab_size}", name
            )
