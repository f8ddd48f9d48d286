"""Every check on a request, made before it reaches the engine's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar.compiler import Grammars, Rules
from stoker.engine.request import CONSTRAINTS, Probe, Request, SamplingParams
from stoker.errors import RequestError

MAX_CHOICES = 128
MAX_PROBED_TOKENS = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_LARGEST = 2**63 - 1
# name: (kind, least, most, whether the least itself is refused)
_RANGES: Mapping[str, tuple[type, float, float, bool]] = {
    "max_tokens": (Integral, 0, _LARGEST, False),
    "min_tokens": (Integral, 0, _LARGEST, False),
    "n": (Integral, 1, MAX_CHOICES, False),
    "best_of": (Integral, 1, MAX_CHOICES, False),
    "temperature": (Real, 0, 1000, False),
    "top_k": (Integral, -1, _LARGEST, False),
    "top_p": (Real, 0, 1, False),
    "min_p": (Real, 0, 1, False),
    "presence_penalty": (Real, -2, 2, False),
    "frequency_penalty": (Real, -2, 2, False),
    "repetition_penalty": (Real, 0, 1000, True),
    "penalty_window": (Integral, 0, _LARGEST, False),
    "thinking_budget": (Integral, 0, _LARGEST, False),
    "seed": (Integral, -(2**63), 2**64 - 1, False),
}


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int
    max_logprobs: int
    adapters: int = 0
    width: int = 0  # of an input embedding
    has_head: bool = True
    step_tokens: int = 0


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
    if not limits.has_head and (not request.probe or len(request.probe.token_ids)):
        raise RequestError("this model embeds or scores text, and cannot generate any", "model")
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
    if request.probe:
        _check_probe(request.probe, request, limits)
    _check_media(request, limits)
    if len(request.token_types) not in (0, len(prompt)):
        raise RequestError("token_types must have one for each token", "token_types")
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
    if params.best_of is not None and params.best_of < params.n:
        raise RequestError(f"best_of is {params.best_of}, but must be at least n, which is {params.n}", "best_of")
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


def _check_probe(probe: Probe, request: Request, limits: Limits) -> None:
    if request.params.max_tokens != 0 or request.params.prompt_logprobs is not None:
        raise RequestError("a probe needs max_tokens=0, and no prompt_logprobs", "probe")
    positions = probe.positions
    if not (len(positions) or (len(probe.token_ids) and not probe.mean)) or len(probe.token_ids) > MAX_PROBED_TOKENS:
        raise RequestError(f"a probe needs positions, or up to {MAX_PROBED_TOKENS} token ids", "probe")
    _check_tokens("probe", probe.token_ids, limits)
    ends = [*positions[:2], *positions[2:][-1:]] if isinstance(positions, range) else positions
    if not all(isinstance(each, Integral) for each in ends) or any(
        a >= b for a, b in pairwise([-1, *ends, len(request.prompt)])
    ):
        raise RequestError("a probe's positions must ascend, within the prompt", "probe")


def _check_media(request: Request, limits: Limits) -> None:
    free = 0
    for each in request.media:
        count = len(each.embeddings)
        if not count or each.embeddings.shape[1:] != (limits.width,):
            raise RequestError(f"media need rows of {limits.width} values, not {each.embeddings.shape}", "media")
        _check_number("media", each.start, Integral, free, len(request.prompt) - count, False)
        if not (isinstance(each.key, bytes) and each.key):
            raise RequestError("media need a hash of their content, as bytes", "media")
        if each.grid and (min(each.grid) < 1 or each.grid[0] * each.grid[1] != count):
            raise RequestError(f"a grid of {each.grid} does not hold {count} rows", "media")
        if each.bidirectional and count > limits.step_tokens:
            raise RequestError(f"{count} rows that see one another exceed a step of {limits.step_tokens}", "media")
        free = each.start + count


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
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < limits.vocab_size:
        return
    for token in tokens:
        whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not whole or not 0 <= token < limits.vocab_size:
            raise RequestError(
                f"{name} has the token id {token!r:.40}, outside the vocabulary of {limits.vocab_size}", name
            )
