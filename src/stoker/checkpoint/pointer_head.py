"""kev's head.pt: a head that points at one of a question's options, and the base that it was trained on."""

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint import selection
from stoker.checkpoint.files import model_error
from stoker.checkpoint.torch_file import Tensor, read_torch_file
from stoker.checkpoint.weight import Floats

log = logging.getLogger("stoker")

_TENSORS = ("q.weight", "q.bias", "k.weight", "k.bias")


@dataclass(frozen=True, eq=False)
class PointerHead:
    """`delimiters` are five token ids that stand in for kev's own, where the base has none."""

    base: str
    base_revision: str | None
    query: Floats
    query_bias: Floats
    key: Floats
    key_bias: Floats
    temperature: float
    delimiters: tuple[int, ...] | None

    def logits(self, hidden: Floats) -> Floats:
        """From a row for each option, then one for the question. Before the temperature."""
        # einsum, because BLAS would wake threads that spin on the engine's cores.
        query = np.einsum("dh,h->d", self.query, hidden[-1]) + self.query_bias
        scores = np.einsum("oh,h->o", hidden[:-1], np.einsum("dh,d->h", self.key, query))
        return np.asarray((scores + (self.key_bias * query).sum()) / math.sqrt(len(query)))


def read_pointer_head(folder: Path) -> PointerHead | None:
    if not os.path.lexists(path := folder / selection.POINTER_HEAD):
        return None
    saved = read_torch_file(path)
    if not isinstance(saved, dict) or not saved.keys() & {"base", "head"}:
        log.warning("%s is not a decision head in kev's layout, and is not used.", path)
        return None

    def field(name: str, kinds: tuple[type, ...], wanted: str, default: object = None) -> Any:
        if type(value := saved.get(name, default)) not in kinds:
            raise model_error(path, f"{name} must be {wanted}")
        return value

    for experiment in ("option_isolation", "special_embeddings"):
        if saved.get(experiment):
            raise model_error(path, f"{experiment} is not supported")
    form = "lora" if selection.is_adapter(selection.list_folder(folder)) else "full"
    if field("weights", (str,), "lora or full", "lora") != form:
        raise model_error(path, f"weights is {saved.get('weights', 'lora')!r:.40}, but the folder's are {form!r}")
    if not 1e-3 <= (temperature := field("temperature", (int, float), "a number", 1.0)) <= 1e3:
        raise model_error(path, "temperature must be from 0.001 to 1000")
    delimiters = field("delimiters", (list, tuple, type(None)), "five token ids")
    if delimiters is not None and [type(each) for each in delimiters] != [int] * 5:
        raise model_error(path, "delimiters must be five token ids")
    return PointerHead(
        field("base", (str,), "a model's name"),
        field("base_revision", (str, type(None)), "text"),
        *_tensors(path, field("head", (dict,), "a state dict"), field("head_dim", (int,), "a whole number", 256)),
        float(temperature),
        tuple(delimiters) if delimiters else None,
    )


def _tensors(path: Path, state: dict[str, object], size: int) -> tuple[Floats, Floats, Floats, Floats]:
    tensors = [each for name in _TENSORS if isinstance(each := state.get(name), Tensor)]
    if len(tensors) != len(_TENSORS) or len(state) != len(_TENSORS):
        raise model_error(path, f"head must hold the tensors {', '.join(_TENSORS)}, and no others")
    query, query_bias, key, key_bias = values = [each.floats() for each in tensors]
    if [each.shape for each in values] != [(size, *query.shape[-1:]), (size,)] * 2:
        raise model_error(path, f"its tensors' shapes {[list(each.shape) for each in values]} do not fit its head_dim")
    if not all(np.isfinite(each).all() for each in values):
        raise model_error(path, "has values that are not finite")
    return query, query_bias, key, key_bias
