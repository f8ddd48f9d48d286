"""The tokenizer stored in a GGUF file."""

import numpy as np
import tokenizers
from tokenizers import processors

from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.vocabularies import VOCABULARIES
from stoker.checkpoint.tokenizer import Tokenizer, library_errors

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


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
    with library_errors(metadata.file.path):
        backend, add_bos = VOCABULARIES[kind](metadata, _vocab(metadata, tokens))
        backend.add_tokens(
            [
                tokenizers.AddedToken(tokens[i], special=bool(types[i] != _USER_DEFINED), normalized=False)
                for i in np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED)))
            ]
        )
        first = ["bos"] if metadata.get_or("tokenizer.ggml.add_bos_token", add_bos) and "bos" in ids else []
        last = ["eos"] if metadata.get_or("tokenizer.ggml.add_eos_token", False) and "eos" in ids else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=[(role, ids[role]) for role in first + last]
        )
        return Tokenizer(
            backend,
            eos_ids=[ids[role] for role in ("eos", "eot", "eom") if role in ids],
            chat_template=metadata.get("tokenizer.chat_template", str),
            tool_template=metadata.get("tokenizer.chat_template.tool_use", str),
            special_tokens={name: tokens[ids[role]] for name, role in ROLES.items() if role in ids},
            unused_ids=np.flatnonzero(types == _UNUSED).tolist(),
        )


def _vocab(metadata: Metadata, tokens: list[str]) -> dict[str, int]:
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(vocab) < len(tokens):
        repeated = next(token for token_id, token in enumerate(tokens) if vocab[token] != token_id)
        raise metadata.file.error(f"the token {repeated!r} is in the vocabulary twice")
    return vocab


def _role_ids(metadata: Metadata, vocab_size: int) -> dict[str, int]:
    ids = {}
    for role in (*ROLES.values(), "eot", "eom"):
        key = f"tokenizer.ggml.{role}_token_id"
        token_id = metadata.get(key, int)
        if token_id is None or token_id in (-1, 2**32 - 1):  # converters write "none" in both ways
            continue
        if not 0 <= token_id < vocab_size:
            raise metadata.file.error(f"{key} is {token_id}, but there are {vocab_size} tokens")
        ids[role] = token_id
    return ids
