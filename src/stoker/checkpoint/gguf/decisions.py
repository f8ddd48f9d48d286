"""A decision model in GGUF: its kind, template and temperatures, and kev's pointer head."""

import math
from typing import cast, get_args

import numpy as np

from stoker.checkpoint.declared_decisions import DeclaredDecisions, Kind
from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.pointer_head import PointerHead
from stoker.checkpoint.weight import Weight

TEMPLATE_KEY = "tokenizer.chat_template.systemone"
DELIMITERS_KEY = "stoker.pointer_delimiters"
HEAD_WEIGHT, HEAD_BIAS = "cls.output.weight", "cls.output.bias"  # the query's rows, and then the key's


def decision_kind(metadata: Metadata, prefix: str) -> Kind | None:
    if (kind := metadata.get(f"{prefix}.decision.type", str)) not in (None, *get_args(Kind)):
        supported = ", ".join(get_args(Kind))
        raise metadata.file.error(f"is a decision model of the kind {kind!r:.40}; supported: {supported}")
    return cast(Kind | None, kind)


def take_decisions(metadata: Metadata, prefix: str, kind: Kind, stored: dict[str, Weight]) -> DeclaredDecisions:
    """Removes a pointer head's tensors from `stored`."""

    def numbers(group: str, least: float) -> dict[str, float]:
        start = f"{prefix}.decision.{group}."
        found = {key: metadata.require(key, float) for key in metadata.values if key.startswith(start)}
        for key in (key for key, value in found.items() if not least < value < math.inf):
            raise metadata.file.error(f"{key} cannot be {found[key]}")
        return {key.removeprefix(start): value for key, value in found.items()}

    head = _take_head(metadata, stored) if kind == "kev" else None
    template = None if head and head.delimiters else metadata.require(TEMPLATE_KEY, str)
    return DeclaredDecisions(kind, template, numbers("temperature", 0), numbers("score_bias", -math.inf), head)


def _take_head(metadata: Metadata, stored: dict[str, Weight]) -> PointerHead:
    weight, bias = stored.pop(HEAD_WEIGHT, None), stored.pop(HEAD_BIAS, None)
    if weight is None or bias is None or len(weight.shape) != 2 or bias.shape != weight.shape[:1] or weight.rows % 2:
        raise metadata.file.error(f"needs a pointer head in {HEAD_WEIGHT} and {HEAD_BIAS}, of two equal halves")
    (query, key), (query_bias, key_bias) = np.split(weight.floats(), 2), np.split(bias.floats(), 2)
    delimiters = tuple(map(int, metadata.numbers(DELIMITERS_KEY, 5))) if DELIMITERS_KEY in metadata.values else None
    return PointerHead("", None, query, query_bias, key, key_bias, 1.0, delimiters)
