"""How a vocabulary spells bytes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tokenizers
from tokenizers import decoders

SPACE_MARK = "▁"

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class Spelling:
    """`space_prefix`: encoding puts a space before the text, which decoding must take off."""

    piece_bytes: Callable[[str], bytes]
    added_token_bytes: Callable[[str], bytes]
    space_prefix: bool


def spelling_of(backend: tokenizers.Tokenizer) -> Spelling:
    if backend.decoder is None:  # the library then joins tokens with spaces
        return Spelling(_word_bytes, _word_bytes, space_prefix=True)
    steps = _steps(json.loads(backend.decoder.__getstate__()))
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return Spelling(_byte_level_bytes, str.encode, space_prefix=False)
    if kinds == {"WordPiece"}:
        return Spelling(partial(_wordpiece_bytes, steps[0]["prefix"]), _word_bytes, space_prefix=True)
    if kinds <= _SENTENCEPIECE_STEPS:
        return Spelling(_sentencepiece_bytes, _sentencepiece_bytes, any(map(_strips_space, steps)))
    raise ValueError(
        f"unsupported decoder {'+'.join(sorted(kinds))}; supported: byte-level, SentencePiece and WordPiece"
    )


def sentencepiece_decoder(*, space_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if space_prefix else steps)


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


def _strips_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # a piece outside the byte alphabet stands for itself
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()


def _wordpiece_bytes(prefix: str, piece: str) -> bytes:
    return piece.removeprefix(prefix).encode() if piece.startswith(prefix) else _word_bytes(piece)


def _word_bytes(piece: str) -> bytes:
    return b" " + piece.encode()
