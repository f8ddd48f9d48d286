"""question_heads.json: for each of an encoder's fixed questions, a linear layer from a text's vector to its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stoker.checkpoint.files import model_error
from stoker.checkpoint.weight import Floats
from stoker.system.files import write_bytes

VERSION = 1


@dataclass(frozen=True, eq=False)
class QuestionHead:
    """`question` is as a request gives it. `weight` has a row for each option, whose last value is the bias."""

    question: dict[str, Any]
    weight: Floats

    def logits(self, vector: Floats) -> Floats:
        # einsum, because BLAS would wake threads that spin on the engine's cores.
        return np.asarray(np.einsum("oh,h->o", self.weight[:, :-1], vector) + self.weight[:, -1])


class _Head(msgspec.Struct):
    question: dict[str, Any]
    weight: list[bytes]  # rows of little-endian float32, in base64


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    heads: dict[str, _Head]


def parse_question_heads(text: str, source: Path, width: int) -> dict[str, QuestionHead]:
    """`width` is that of the model's vectors."""
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise ValueError(f"they have version {version}, and this stoker reads {VERSION}; upgrade stoker")
        return {id: _head(each, width) for id, each in msgspec.json.decode(text, type=_File).heads.items()}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise model_error(source, f"its question heads cannot be read: {error!s:.300}") from None


def _head(stored: _Head, width: int) -> QuestionHead:
    criteria = stored.question.get("criteria")
    options = 2 if stored.question.get("type") == "noul" else len(criteria) if isinstance(criteria, dict | list) else 1
    if [len(row) for row in stored.weight] != [4 * (width + 1)] * options:
        raise ValueError(f"they must have a row for each option, made for vectors of {width} values")
    weight = np.frombuffer(b"".join(stored.weight), "<f4").reshape(options, width + 1)
    if not np.isfinite(weight).all():
        raise ValueError("they have values that are not finite")
    return QuestionHead(stored.question, weight)


def write_question_heads(path: Path, heads: Mapping[str, QuestionHead]) -> None:
    stored = {
        id: _Head(each.question, [row.astype("<f4").tobytes() for row in each.weight]) for id, each in heads.items()
    }
    write_bytes(path, msgspec.json.encode(_File(VERSION, stored)))
