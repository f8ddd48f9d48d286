"""A bound on what one request's reply may hold, since all of it stays in memory until it is sent."""

from dataclasses import replace

from stoker.chat.request import ChatRequest
from stoker.errors import RequestError
from stoker.llm.generation import generate
from stoker.llm.job import Job
from stoker.llm.model import Model

MAX_REPLY_TOKENS = 1 << 21
MAX_REPLY_LOGPROBS = 1 << 20


def reply_job(model: Model, *requests: ChatRequest, echoes: bool = False) -> Job:
    """`generate`, for requests whose reply cannot outgrow the bounds. One with no `max_tokens` ends at them.

    With `echoes`, each choice repeats its prompt.
    """
    job = generate(model, *requests)  # which checks the numbers that are used here
    tokens, logprobs, open_tokens, open_logprobs = MAX_REPLY_TOKENS, MAX_REPLY_LOGPROBS, 0, 0
    rooms = [model.engine.max_model_len - len(each.prompt) for each in requests]
    for request, room in zip(requests, rooms, strict=True):
        params, samples = request.params, request.params.best_of or request.params.n
        scores = samples * _scores_a_token(params.logprobs)
        tokens -= echoes * params.n * len(request.prompt)
        logprobs -= (params.n if echoes else 1) * len(request.prompt) * _scores_a_token(params.prompt_logprobs)
        if params.max_tokens is None:
            open_tokens, open_logprobs = open_tokens + samples, open_logprobs + scores
        length = 1 if params.max_tokens is None else min(room, params.max_tokens)
        tokens, logprobs = tokens - samples * length, logprobs - scores * length
    if logprobs < 0:
        raise _too_large(MAX_REPLY_LOGPROBS - logprobs, MAX_REPLY_LOGPROBS, "log-probabilities", "logprobs")
    if tokens < 0:
        raise _too_large(MAX_REPLY_TOKENS - tokens, MAX_REPLY_TOKENS, "tokens", "max_tokens")
    pairs = (tokens, open_tokens), (logprobs, open_logprobs)
    longest = min((1 + left // each for left, each in pairs if each), default=None)
    if longest is None or longest >= max(rooms):
        return job
    return generate(model, *(_ending_at(longest, each) for each in requests))


def _scores_a_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives


def _ending_at(longest: int, request: ChatRequest) -> ChatRequest:
    params = request.params
    return replace(request, params=replace(params, max_tokens=longest)) if params.max_tokens is None else request


def _too_large(count: int, most: int, what: str, field: str) -> RequestError:
    cure = "ask for fewer choices, tokens or log-probabilities"
    return RequestError(f"the reply could hold {count} {what}, over the limit of {most}; {cure}", field)
