"""Reading a file's header back before its weights are written, to refuse what GGUF cannot say."""

import re
from dataclasses import fields
from typing import Any

import numpy as np

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import ModelError
from stoker.graph.program import Op, Program, Projection, Reach, Value
from stoker.tools.quantize.vocabulary import PROBE


def require_same_program(source: Program, written: Program) -> None:
    for ours, theirs in zip(source.ops, written.ops, strict=False):
        if type(ours) is not type(theirs):
            raise ModelError(f"GGUF implies {_name(theirs)} where the model has {_name(ours)}")
        for field in fields(ours):
            if not _same(getattr(ours, field.name), getattr(theirs, field.name), written.context):
                raise ModelError(f"GGUF has no way to state the {field.name} of the model's {_name(ours)}")


def require_same_tokenizer(source: Tokenizer, written: Tokenizer) -> None:
    specials = (token for token, token_id in source.special_ids.items() if token_id < written.vocab_size)
    for text in (PROBE, "".join(f" a {token} b{token}c" for token in specials)):
        if source.encode(text, add_special_tokens=True) != written.encode(text, add_special_tokens=True):
            raise ModelError("GGUF has no way to state how its tokenizer cuts text")
    if lost := source.stop_ids - written.stop_ids:
        raise ModelError(f"GGUF has no way to state the stop tokens {sorted(lost)}")


def _name(op: Op) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", " ", type(op).__name__).lower()


def _same(a: Any, b: Any, context: int) -> bool:
    if a is None or b is None:
        return a is b
    match a:
        case tuple():
            return len(a) == len(b) and all(_same(*pair, context) for pair in zip(a, b, strict=True))
        case Value():
            return bool(a.width == b.width)
        case Projection():
            return a.weight.shape == b.weight.shape and _same(a.bias, b.bias, context)
        case Reach():
            return bool(a == b) or all(not 0 < reach.window < context for reach in (a, b))
        case float() | np.ndarray():
            return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-4, atol=1e-7, equal_nan=True)
    return bool(a == b)
