"""Whose token ids `/v1/embeddings` was sent. OpenAI's API takes tiktoken's, and LangChain sends them by default."""

import logging
from functools import cache
from typing import TYPE_CHECKING

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import RequestError
from stoker.llm.texts import Input
from stoker.server.http.known import warn_once

if TYPE_CHECKING:
    from tiktoken import Encoding

logger = logging.getLogger("stoker")

_ENCODING = "cl100k_base"  # that of OpenAI's embedding models, and LangChain's for a name that it does not know
_MOST_IDS = 300_000  # in one request to OpenAI, so its clients send no more
_SAMPLED = 8  # lists, as all of a request's come from one tokenizer


def read_token_ids(tokenizer: Tokenizer, inputs: list[Input], *, offline: bool) -> list[Input]:
    """Turns tiktoken's ids into text. Ids are a tokenizer's if they are just what it makes of their text.

    A short text's often are so for both. Then only special tokens at both ends prove them the model's.
    """
    lists = [each for each in inputs if isinstance(each, list) and each]
    if any(len(ids) > _MOST_IDS for ids in lists):
        return inputs  # taken as the model's, and refused as too long without the cost of reading it
    marks = [_special_marks(tokenizer, ids) for ids in lists[:_SAMPLED]]
    if all(each and each[0] and each[-1] for each in marks):
        return inputs
    if not offline and sum(map(len, lists)) <= _MOST_IDS and (encoding := _load_encoding()):
        texts = [_text(encoding, each) if isinstance(each, list) and each else each for each in inputs]
        read = [each for each in texts if each is not None]
        own = all(each or _is_verbatim(tokenizer, ids) for each, ids in zip(marks, lists, strict=False))
        tiktokens = len(read) == len(inputs)
        if own and not tiktokens:
            return inputs
        if tiktokens and not own:
            warn_once("token ids to embed are read as tiktoken's; set own_token_ids to true for the model's own")
            return read
    raise RequestError(
        "input holds token ids that may be tiktoken's or this model's, and a wrong guess gives a wrong vector. "
        "Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
        "If they are this model's own ids, set own_token_ids to true",
        "input",
        "ambiguous_token_ids",
    )


def _special_marks(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """1 for each token that the tokenizer added. Empty unless `ids` are its own."""
    if not all(0 <= each < tokenizer.vocab_size for each in ids):
        return []
    if tokenizer.encode(tokenizer.backend.decode(ids, skip_special_tokens=True), add_special_tokens=True) != ids:
        return []
    before, after = map(len, tokenizer.frame)
    return [1] * before + [0] * (len(ids) - before - after) + [1] * after


def _is_verbatim(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Whether they are its own with nothing added: bare, or with special tokens that their text spells."""
    if not all(0 <= each < tokenizer.vocab_size for each in ids):
        return False
    return tokenizer.encode(tokenizer.backend.decode(ids, skip_special_tokens=False), add_special_tokens=False) == ids


def _text(encoding: "Encoding", ids: list[int]) -> str | None:
    try:
        text = encoding.decode(ids)
        return text if encoding.encode(text, disallowed_special=()) == ids else None  # encode_ordinary can panic
    except (KeyError, OverflowError, ValueError):
        return None


@cache
def _load_encoding() -> "Encoding | None":
    """tiktoken downloads it, unless a client on this machine already has. A failure is kept: it can take minutes."""
    import tiktoken

    try:
        return tiktoken.get_encoding(_ENCODING)
    except (OSError, ValueError) as error:
        logger.warning("tiktoken's ids will be refused, as it cannot load %s: %s", _ENCODING, error)
        return None
