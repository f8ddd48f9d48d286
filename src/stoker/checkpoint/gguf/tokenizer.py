"""The tokenizer stored in a GGUF file."""

import logging
import re
from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from stoker.checkpoint.gguf.encoder_vocabularies import (
    encoder_frame,
    masks,
    unigram,
    wordpiece,
    wordpiece_roles,
    wordpiece_spelling,
)
from stoker.checkpoint.gguf.encoders import ENCODER_ARCHITECTURES
from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS, SPACE_MARKING
from stoker.checkpoint.tokenizer import END_OF_TURN, SPACE_MARK, Tokenizer, library_errors, sentencepiece_decoder

logger = logging.getLogger(__name__)
_LONGEST_MERGED_PIECE = 512  # SentencePiece's own limit; finding a piece's merges is quadratic in its length
# A pipeline, and whether it starts text with BOS where the file does not say.
Pipeline = tuple[tokenizers.Tokenizer, bool]
Merges = list[tuple[str, str]]


def _bpe(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    name = metadata.get("tokenizer.ggml.pre", str) or _implied_pre_tokenizer(metadata, vocab)
    if not name:
        logger.warning("%s names no pre-tokenizer; using the default, which may not suit it", metadata.file.path)
    if name in SPACE_MARKING:
        return _space_marking(metadata, vocab, _merges(metadata, vocab), prefixed=False), SPACE_MARKING[name]
    pre = PRE_TOKENIZERS.get(name or "default")
    if pre is None:
        supported = ", ".join((*PRE_TOKENIZERS, *SPACE_MARKING))
        raise metadata.file.error(f"has unsupported pre-tokenizer {name}; supported: {supported}")
    backend = tokenizers.Tokenizer(models.BPE(vocab, _merges(metadata, vocab), ignore_merges=pre.ignore_merges))
    if metadata.get_or("tokenizer.ggml.normalizer.nfc", pre.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre.build()
    backend.decoder = decoders.ByteLevel()
    return backend, pre.add_bos


def _implied_pre_tokenizer(metadata: Metadata, vocab: dict[str, int]) -> str | None:
    """The first files of Llama 3 and Qwen1.5 are older than the key, and the default cuts their text wrongly."""
    if "<|begin_of_text|>" in vocab and "<|start_header_id|>" in vocab:
        return "llama-bpe"
    return "qwen2" if metadata.get("general.architecture", str) == "qwen2" else None


def _merges(metadata: Metadata, vocab: dict[str, int]) -> Merges:
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left + right not in vocab:  # the library would panic
            raise metadata.file.error(f"the merge {merge!r} makes a token that is not in the vocabulary")
        merges.append((left, right))
    return merges


_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# llama.cpp stops at these too. Some vocabularies have them as ordinary text, so only control tokens count.
_END_OF_TEXT = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_TURN_MARKER = re.compile(r"<\|\w+\|>|<start_of_turn>")
# Special in the model's own tokenizer. llama.cpp's converter gives them other types.
_GEMMA4_MARKERS = {
    "<eos>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}
EXTRAS_KEY = "stoker.tokenizer"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class Extras(msgspec.Struct):
    """What llama.cpp has no keys for: every stop token, and the added tokens that have each of `TOKEN_FLAGS`."""

    stop_ids: frozenset[int]
    flags: dict[str, frozenset[int]] = {}


def _sentencepiece(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    # SentencePiece joins the neighbours that make the best-scoring piece: BPE with every split of a piece as a merge.
    scores = metadata.numbers("tokenizer.ggml.scores", len(vocab)).tolist()
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=lambda piece: -scores[vocab[piece]])
        if len(piece) <= _LONGEST_MERGED_PIECE
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    return _space_marking(metadata, vocab, merges, metadata.get_or("tokenizer.ggml.add_space_prefix", True)), True


def _space_marking(metadata: Metadata, vocab: dict[str, int], merges: Merges, prefixed: bool) -> tokenizers.Tokenizer:
    unknown = "<unk>" if "<unk>" in vocab else None
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # This key also says whether a space follows each special token.
    if scheme := metadata.get("tokenizer.ggml.metaspace.prepend_scheme", str):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme, split=False)
        prefixed = scheme != "never"
    else:
        prefix = [normalizers.Prepend(SPACE_MARK)] if prefixed else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(" ", SPACE_MARK), *prefix])
    backend.decoder = sentencepiece_decoder(space_prefix=prefixed)
    return backend


def _gemma4(metadata: Metadata, vocab: dict[str, int]) -> Pipeline:
    return _space_marking(metadata, vocab, _merges(metadata, vocab), prefixed=False), True


VOCABULARIES: dict[str, Callable[[Metadata, dict[str, int]], Pipeline]] = {
    "gpt2": _bpe,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": wordpiece,
    "t5": unigram,
}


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
    if kind == "bert":
        tokens = list(map(wordpiece_spelling, tokens, (types != _NORMAL).tolist()))
        ids |= wordpiece_roles(tokens)
    encodes = metadata.get("general.architecture", str) in ENCODER_ARCHITECTURES
    template = metadata.get("tokenizer.chat_template", str)
    markers = _markers(template, (tokens[token_id] for token_id in ids.values() if token_id < len(tokens)))
    types[[i for i, token in enumerate(tokens) if token in markers and types[i] == _NORMAL]] = _CONTROL
    if converted_gemma4 := kind == "gemma4" and EXTRAS_KEY not in metadata.values:
        types[[i for i, token in enumerate(tokens) if token in _GEMMA4_MARKERS]] = _CONTROL
    extras = metadata.json(EXTRAS_KEY, Extras) or Extras(
        frozenset(i for i in np.flatnonzero(types == _CONTROL).tolist() if tokens[i] in _END_OF_TEXT),
        {"lstrip": masks(tokens)} if encodes else {"rstrip": _stripping(metadata, tokens, types)},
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
        # Gemma 4's first files deny it, and llama.cpp overrules them too.
        add_bos = converted_gemma4 or metadata.get_or("tokenizer.ggml.add_bos_token", add_bos)
        first = ["bos"] if add_bos and "bos" in ids else []
        last = ["eos"] if metadata.get_or("tokenizer.ggml.add_eos_token", False) and "eos" in ids else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=[(role, ids[role]) for role in first + last]
        )
        if encodes:
            backend.post_processor = encoder_frame(metadata, ids)
        stops = _listed(metadata, "tokenizer.ggml.eos_token_ids")  # which only Ollama writes
        stops += [ids[role] for role in _STOP_ROLES if role in ids]
        return Tokenizer(
            backend,
            eos_ids=[*extras.stop_ids, *stops],
            chat_template=template,
            tool_template=metadata.get("tokenizer.chat_template.tool_use", str),
            special_tokens={name: tokens[ids[role]] for name, role in ROLES.items() if role in ids},
            suppressed_ids=_listed(metadata, "tokenizer.ggml.suppress_tokens"),
            unused_ids=np.flatnonzero(types == _UNUSED).tolist(),
        )


def _stripping(metadata: Metadata, tokens: list[str], types: NDArray[np.float64]) -> frozenset[int]:
    """Phi-3's markers swallow the spaces after them, which no key says."""
    if (metadata.values.get("general.architecture"), metadata.values["tokenizer.ggml.model"]) != ("phi3", "llama"):
        return frozenset()
    added = np.flatnonzero(np.isin(types, (_CONTROL, _USER_DEFINED))).tolist()
    return frozenset(i for i in added if tokens[i] not in ("<s>", "<|endoftext|>"))


def _listed(metadata: Metadata, key: str) -> list[int]:
    listed = metadata.get(key, Array)
    return metadata.numbers(key, listed.count).astype(int).tolist() if listed else []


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
