"""A traced model's tensors under GGUF's names, as they are before any rounding."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.gguf.schema import Architecture
from stoker.checkpoint.gguf.transforms import Config
from stoker.checkpoint.weight import Weight
from stoker.graph.program import Experts, Program, Projection, Route, Weighted

_LAYER = re.compile(r"(?<=^model\.layers\.)[0-9]+(?=\.)")


@dataclass(frozen=True)
class Part:
    """`name` is its projection's. GGUF's column j is Hugging Face's `columns[j]`."""

    name: str
    weight: Weight
    columns: np.ndarray | slice


Tensors = dict[str, Sequence[Part]]
"""A stack of experts has a part for each. Any other tensor has one."""


def gguf_tensors(
    program: Program, weights: Mapping[str, Weight], architecture: Architecture, config: Config
) -> Tensors:
    """Routers and experts come from the program, which has them alike however the checkpoint stores them."""
    tensors = dict(_mixtures(program))
    table = {ours: (theirs, tensor) for tensor in architecture.tensors for ours, theirs in tensor.names()}
    projections = program.projections()
    projected, tied = {each.name for each in projections}, projections[0].weight is projections[-1].weight
    for name, weight in weights.items():
        if (known := table.get(_LAYER.sub("{}", name))) is None or (tied and name == "lm_head.weight"):
            continue
        pattern, tensor = known
        if "_exps." in pattern:
            continue
        stored, module = tensor.to_gguf(weight, config), name.removesuffix(".weight")
        columns = _order(weight)[np.argsort(_order(stored))] if module in projected else slice(None)
        tensors[pattern.format(_layer(name))] = [Part(module, stored, columns)]
    return dict(sorted(tensors.items(), key=lambda item: _layer(item[1][0].name)))


def _layer(name: str) -> int:
    return int(found[0]) if (found := _LAYER.search(name)) else -1


def _order(weight: Weight) -> np.ndarray:
    return np.arange(weight.columns) if weight.column_order is None else weight.column_order


def _mixtures(program: Program) -> Iterator[tuple[str, Sequence[Part]]]:
    makers = {op.outputs[0]: op for op in program.body if isinstance(op, Weighted)}
    for op in program.body:
        if isinstance(op, Route):
            yield from _stack("ffn_gate_inp", makers[op.inputs[0]].projections)
        elif isinstance(op, Experts):
            for index, part in enumerate(("gate", "up", "down")):
                yield from _stack(f"ffn_{part}_exps", op.projections[index::3])


def _stack(name: str, projections: Sequence[Projection]) -> Iterator[tuple[str, Sequence[Part]]]:
    module = f"blk.{_layer(projections[0].name)}.{name}"
    yield f"{module}.weight", [Part(each.name, each.weight, slice(None)) for each in projections]
    biases = [Weight.from_floats(f"{each.name}.bias", each.bias) for each in projections if each.bias is not None]
    if biases:
        yield f"{module}.bias", [Part(bias.name, bias, slice(None)) for bias in biases]
