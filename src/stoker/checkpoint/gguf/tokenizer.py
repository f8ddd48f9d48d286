"""The tokenizer stored in a GGUF file."""

import re
from collections.abc import Iterable

import msgspec
import numpy as np
import tokenizers
from tokenizers import processors

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.vocabularies import VOCABULARIES
from stoker.checkpoint.tokenizer import END_OF_TURN, Tokenizer, library_errors

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp stops at these too. Some vocabularies have them as ordinary text, so only control tokens count.
_END_OF_TEXT = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_TURN_MARKER = re.compile(r"<\|\w+\|>|<start_of_turn>")
EXTRAS_KEY = "stoker.tokenizer"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class Extras(msgspec.Struct):
    """What llama.cpp has no keys for: every stop token, and the added tokens that have each of `TOKEN_FLAGS`."""

    stop_ids: frozenset[int]
    flags: dict[str, frozenset[int]] = {}


def load_gguf_tokenizer(metadata: Metadata) -> Tokenizer:
    kind = metadata.require("tokenizer.ggml.model", str)
    if kind not in VOCABULARIES:
        raise metadata.file.error(f"has unsupported tokenizer {kind}; supported: {', '.join(VOCABULARIES)}")
    tokens = metadata.strings("tokenizer.ggml.tokens")
    types = np.ones(len(tokens))
    if "tokenizer.ggml.token_type" in metadata.values:
        types[:] = metadata.numbers("tokenizer.ggml.token_type", len(tokens))
    for token_id in [token_id for token_id, token in enumerate(tokens) if not token]:
        tokens[token_id], types[token_id] = f"[EMPTY_{token_id}]", _UNUSED
    ids = (_SENTENCEPIECE_IDS if kind == "llama" else {}) | _role_ids(metadata, len(tokens))
    template = metadata.get("tokenizer.chat_template", str)
    markers = _markers(template, (tokens[token_id] for token_id in ids.values() if token_id < len(tokens)))
    types[[i for i, token in enumerate(tokens) if token in markers and types[i] == _NORMAL]] = _CONTROL
    extras = metadata.json(EXTRAS_KEY, Extras) or Extras(
        frozenset(i for i in np.flatnonzero(types == _CONTROL).tolist() if tokens[i] in _END_OF_TEXT)
    )
    with library_errors(metadata.file.path):
        backend, add_bos = VOCABULARIES[kind](metadata, _vocab(metadata, tokens))
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    tokens[i],
                    special=bool(types[i] != _USER_DEFINED),
                    **{flag: i in extras.flags.get(flag, ()) for flag in TOKEN_FLAGS},
                )
                for i in np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
            ]
        )
        first = ["bos"] if metadata.get_or("tokenizer.ggml.add_bos_token", add_bos) and "bos" in ids else []
        last = ["eos"] if metadata.get_or("tokenizer.ggml.add_eos_token", False) and "eos" in ids else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=[(role, ids[role]) for role in first + last]
        )
        return Tokenizer(
            backend,
            eos_ids=[*extras.stop_ids, *(ids[role] for role in _STOP_ROLES if role in ids)],
            chat_template=template,
            tool_template=metadata.get("tokenizer.chat_template.tool_use", str),
            special_tokens={name: tokens[ids[role]] for name, role in ROLES.items() if role in ids},
            unused_ids=np.flatnonzero(types == _UNUSED).tolist(),
        )


def _markers(template: str | None, with_roles: Iterable[str]) -> set[str]:
    """Tokens that are special whatever their type. Converters often type a fine-tune's own as normal."""
    return {*END_OF_TURN, *_TURN_MARKER.findall(template or ""), *filter(_BRACKETED.fullmatch, with_roles)}


def _vocab(metadata: Metadata, tokens: list[str]) -> dict[str, int]:
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(vocab) < len(tokens):
        repeated = next(token for token_id, token in enumerate(tokens) if vocab[token] != token_id)
        raise metadata.file.error(f"the token {repeated!r} is in the vocabulary twice")
    return vocab


def _role_ids(metadata: Metadata, vocab_size: int) -> dict[str, int]:
    ids = {}
    for role in (*ROLES.values(), *_STOP_ROLES):
        key = f"tokenizer.ggml.{role}_token_id"
        token_id = metadata.get(key, int)
        if token_id is None or token_id in (-1, 2**32 - 1):  # converters write "none" in both ways
            continue
        if not 0 <= token_id < vocab_size:
            raise metadata.file.error(f"{key} is {token_id}, but there are {vocab_size} tokens")
        ids[role] = token_id
    return ids
