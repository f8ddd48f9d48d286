"""Logprobs in their three wire forms: chat's, the legacy arrays, and vLLM's `prompt_logprobs`."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.request import Logprob
from stoker.server.http.bodies import Json

# JSON has no -inf; this is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


class PlacedToken(NamedTuple):
    """A token, and the character at which it starts in its choice's text."""

    token_id: int
    logprob: Logprob | None
    offset: int


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """A token's text or, for part of a character, its bytes, so that such tokens stay distinct.

    It is interned, since a reply may have a million.
    """
    data = tokenizer.token_bytes(token_id)
    try:
        return sys.intern(data.decode())
    except UnicodeDecodeError:
        return sys.intern("bytes:" + "".join(f"\\x{byte:02x}" for byte in data))


def chat_logprobs(tokenizer: Tokenizer, logprobs: Iterable[Logprob]) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        data = list(tokenizer.token_bytes(token_id))
        return {"token": token_name(tokenizer, token_id), "logprob": _finite(logprob), "bytes": data}

    content = [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]} for each in logprobs
    ]
    return {"content": content, "refusal": None}


def legacy_logprobs(tokenizer: Tokenizer, tokens: Sequence[PlacedToken], alternatives: int) -> Json:
    def top(logprob: Logprob) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token_id, value in _with_own_token(logprob, alternatives):
            by_name.setdefault(token_name(tokenizer, token_id), _finite(value))
        return by_name

    return {
        "tokens": [token_name(tokenizer, token.token_id) for token in tokens],
        "token_logprobs": [token.logprob and _finite(token.logprob.logprob) for token in tokens],
        "top_logprobs": [token.logprob and top(token.logprob) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def prompt_logprobs_field(
    tokenizer: Tokenizer, logprobs: Iterable[Logprob | None] | None, alternatives: int | None
) -> Json:
    """The field, if it was asked for. A token that is not among the alternatives has no known rank."""
    if logprobs is None or alternatives is None:
        return {}

    def entry(logprob: Logprob) -> Json:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(logprob.top, 1)}
        return {
            str(token_id): {
                "logprob": _finite(value),
                "rank": ranks.get(token_id),
                "decoded_token": token_name(tokenizer, token_id),
            }
            for token_id, value in _with_own_token(logprob, alternatives)
        }

    return {"prompt_logprobs": [None, *(entry(each) for each in logprobs if each)]}


def _with_own_token(logprob: Logprob, alternatives: int) -> list[tuple[int, float]]:
    return [*logprob.top[:alternatives], (logprob.token_id, logprob.logprob)]


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
