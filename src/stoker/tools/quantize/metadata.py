"""The GGUF keys that describe a file, its tokenizer, and its defaults for sampling and decisions."""

import json
import logging
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from gguf import GGML_QUANT_VERSION, LlamaFileType, TokenType

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.decision_settings import parse_decision_settings
from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import Array, Metadata, read_header
from stoker.checkpoint.gguf.model import DECISIONS_KEY, EMBEDDING_KEY, POOLING_TYPES, SAMPLING_KEYS
from stoker.checkpoint.gguf.ollama import standardised
from stoker.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from stoker.checkpoint.gguf.tokenizer import EXTRAS_KEY, ROLES, TOKEN_FLAGS, Extras
from stoker.checkpoint.quantize import Target
from stoker.checkpoint.selection import DECISION_SETTINGS
from stoker.checkpoint.sentence import Embedding, is_sentence_folder, read_pipeline, read_wording
from stoker.checkpoint.tokenizer import END_OF_TURN, SPACE_MARK, Tokenizer
from stoker.errors import ModelError
from stoker.system.textfile import read_text
from stoker.tools.quantize.container import Keys
from stoker.tools.quantize.encoders import unigram_keys, wordpiece_keys

log = logging.getLogger("stoker")
PROBE = (
    "It's 1234567 o'clock, HE'LL say: \"naïveCamelCase é हिन्दी 漢字かな한글 Привет!\"...\n\n"
    "  def f(x_1):\r\n\treturn `a`+$3.50 ^ x//y;\n/z   \n 🙂🙂 ~ 12ab  end'sake\n \n\n A漢字 1,2345"
    "       x  12 a\u200cb"
)
"""A text that each known pre-tokenizer cuts in its own way."""


SERVE_INSTEAD = "serve the folder with --quant instead"
_FILE_TYPES = {"Q4_K": "MOSTLY_Q4_K_M", "Q5_K": "MOSTLY_Q5_K_M", "F32": "ALL_F32"}


def tokenizer_keys(tokenizer: Tokenizer, size: int, prefix: str = "") -> Keys:
    """`size` is the embedding table's, to which llama.cpp needs the vocabulary padded."""
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    if model["type"] not in ("BPE", "WordPiece", "Unigram"):
        raise ModelError(f"its tokenizer is {model['type']}, and only BPE, WordPiece and Unigram can be written")
    tokens, types = _tokens(spec, size)
    if model["type"] != "BPE":
        keys = wordpiece_keys(spec, tokens, types) if model["type"] == "WordPiece" else unigram_keys(spec, size)
    elif model.get("byte_fallback") and prefix == "gemma4":
        keys = {"model": "gemma4", "merges": [" ".join(merge) for merge in model["merges"]], "add_space_prefix": False}
    elif model.get("byte_fallback"):
        keys = _sentencepiece_keys(tokenizer, model, tokens)
    else:
        merges = [" ".join(merge) for merge in model["merges"]]
        keys = {"model": "gpt2", "pre": _pre_tokenizer_name(tokenizer.backend, model), "merges": merges}
    keys |= {"tokens": keys.get("tokens", tokens), "token_type": np.array(types, np.int32)}
    if suppressed := sorted(token for token in tokenizer.suppressed_ids if 0 <= token < size):
        keys["suppress_tokens"] = np.array(suppressed, np.int32)
    roles = _role_ids(tokenizer, model)
    keys |= {f"{role}_token_id": token for role, token in roles.items() if token < size}
    plain, marked = (tokenizer.encode("a", add_special_tokens=marks) for marks in (False, True))
    keys |= {"add_bos_token": marked[:1] != plain[:1], "add_eos_token": marked[-1:] != plain[-1:]}
    if keys["add_bos_token"]:
        keys["bos_token_id"] = marked[0]
    if keys["add_eos_token"] and marked[-1] == tokenizer.special_ids.get("[SEP]"):
        keys["eos_token_id"] = keys["seperator_token_id"] = marked[-1]
    template: Keys = {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    if tokenizer.tool_template:
        template["tokenizer.chat_template.tool_use"] = tokenizer.tool_template
        template["tokenizer.chat_templates"] = ["tool_use"]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template | _extras(tokenizer, spec, roles)


def _unnamed_stops(tokenizer: Tokenizer) -> set[int]:
    """The stop tokens that a reader would not know by their text."""
    return {token for token in tokenizer.stop_ids if tokenizer.backend.id_to_token(token) not in END_OF_TURN}


def _extras(tokenizer: Tokenizer, spec: dict[str, Any], roles: dict[str, int]) -> Keys:
    if lost := sorted(_unnamed_stops(tokenizer) - {roles.get(role) for role in ("eos", "eot", "eom")}):
        log.warning("llama.cpp has keys for three stop tokens, so only stoker will end a reply at %s.", lost)
    flags = {flag: frozenset(each["id"] for each in spec["added_tokens"] if each[flag]) for flag in TOKEN_FLAGS}
    return {EXTRAS_KEY: msgspec.json.encode(Extras(tokenizer.stop_ids, flags), order="sorted").decode()}


def _tokens(spec: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = spec["model"]
    bytes_ = {f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback")}
    vocab = {piece: i for i, (piece, _) in enumerate(model["vocab"])} if model["type"] == "Unigram" else model["vocab"]
    entries = {i: (piece, TokenType.BYTE if piece in bytes_ else TokenType.NORMAL) for piece, i in vocab.items()}
    for token in spec["added_tokens"]:
        piece, kind = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if piece == model.get("unk_token"):
            kind = TokenType.UNKNOWN
        elif not token["special"] and SPACE_MARK in piece and piece in vocab:
            continue  # Gemma's runs of spaces, which merging makes
        entries[token["id"]] = piece, kind
    listed = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)]
    return [piece for piece, _ in listed], [kind for _, kind in listed]


def _sentencepiece_keys(tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str]) -> Keys:
    """A piece scores higher the earlier a merge makes it."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = np.array([-ranks.get(piece, len(model["merges"])) for piece in tokens], np.float32)
    first = tokenizer.encode("a", add_special_tokens=False)[0]
    prefixed = tokenizer.token_bytes(first).startswith(b" ")
    keys: Keys = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}
    if isinstance(marking := tokenizer.backend.pre_tokenizer, tokenizers.pre_tokenizers.Metaspace):
        keys["metaspace.prepend_scheme"] = marking.prepend_scheme
    return keys


def _pre_tokenizer_name(backend: tokenizers.Tokenizer, model: dict[str, Any]) -> str:
    """Known by how it cuts a text, since one pattern has many spellings."""
    words = backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer else None
    alike = {name: pre for name, pre in PRE_TOKENIZERS.items() if pre.build().pre_tokenize_str(PROBE) == words}
    if not alike:
        raise ModelError("its pre-tokenizer is none of those that GGUF has a name for")
    whole_words, nfc = bool(model.get("ignore_merges")), isinstance(backend.normalizer, tokenizers.normalizers.NFC)
    return max(alike, key=lambda name: (alike[name].ignore_merges == whole_words, alike[name].nfc == nfc))


def _role_ids(tokenizer: Tokenizer, model: dict[str, Any]) -> dict[str, int]:
    named = {"unk_token": model.get("unk_token") or "", **tokenizer.special_tokens}
    found = {role: tokenizer.backend.token_to_id(named[name]) for name, role in ROLES.items() if named.get(name)}
    ids = {role: token for role, token in found.items() if token is not None}
    free_roles = [role for role in ("eos", "eot", "eom") if role not in ids]
    unnamed = _unnamed_stops(tokenizer)
    stops = sorted(tokenizer.stop_ids - {ids.get("eos")}, key=lambda token: (token in unnamed, token), reverse=True)
    return ids | dict(zip(free_roles, stops, strict=False))


def general_keys(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, prefix: str, target: Target) -> Keys:
    keys: Keys = {"general.architecture": prefix, "general.name": Path(checkpoint.name).name.removesuffix(".gguf")}
    if checkpoint.path.is_dir():
        keys |= tokenizer_keys(tokenizer, vocab_size, prefix)
        if (decisions := checkpoint.path / DECISION_SETTINGS).exists():
            parse_decision_settings(text := read_text(decisions), decisions)
            keys[DECISIONS_KEY] = text
    else:
        keys |= _copied_keys(standardised(read_header(File(checkpoint.path))).metadata)
        keys |= {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    for name, value in checkpoint.generation.items():
        keys[SAMPLING_KEYS[name]] = np.int32(min(value, vocab_size)) if name == "top_k" else float(value)
    return keys | {
        "general.file_type": int(LlamaFileType[_FILE_TYPES.get(target.name, f"MOSTLY_{target.name}")]),
        "general.quantization_version": GGML_QUANT_VERSION,
    }


def embedding_keys(checkpoint: Checkpoint, prefix: str) -> Keys:
    embedding = _declared_embedding(checkpoint) if is_sentence_folder(checkpoint.path) else checkpoint.embedding
    if embedding is None:
        return {}
    number = {pooling: number for number, pooling in POOLING_TYPES.items()}[embedding.pooling]
    return {f"{prefix}.pooling_type": number, EMBEDDING_KEY: msgspec.json.encode(embedding).decode()}


def _declared_embedding(checkpoint: Checkpoint) -> Embedding:
    pipeline, wording = read_pipeline(checkpoint.path), read_wording(checkpoint.path)
    if any(stage.weights is not None for stage in pipeline.stages):
        raise ModelError(f"GGUF cannot hold the Dense module after its pooling; {SERVE_INSTEAD}")
    if len(pipeline.pooling) > 1 or pipeline.pooling[0] not in POOLING_TYPES.values():
        raise ModelError(f"GGUF has no way to state its pooling, {' and '.join(pipeline.pooling)}; {SERVE_INSTEAD}")
    return Embedding(pipeline.pooling[0], pipeline.pools_prompt, bool(pipeline.stages), wording, checkpoint.text_tokens)


def _copied_keys(metadata: Metadata) -> Keys:
    keys: Keys = {}
    for key, value in metadata.values.items():
        if key.startswith(("general.", "tokenizer.", DECISIONS_KEY, EXTRAS_KEY)) and key != "general.alignment":
            if isinstance(value, Array):
                value = metadata.numbers(key, value.count) if value.dtype else metadata.strings(key)
            keys[key] = value
    return keys
