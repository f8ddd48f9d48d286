"""A traced model's tensors under GGUF's names, as they are before any rounding."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.formats import FORMATS, GGUF_FORMATS, Format
from stoker.checkpoint.gguf.schema import TABLE, Architecture
from stoker.checkpoint.gguf.transforms import Config
from stoker.checkpoint.quantize import nvfp4_scale, quantized
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.graph.ops.experts import Experts, Route
from stoker.graph.ops.lookup import Lookup
from stoker.graph.ops.products import HeadLinear
from stoker.graph.program import Program, Projection, Weighted
from stoker.graph.quantize import shrinks

_LAYER = re.compile(r"(?:(?<=layers\.)|(?<=layer\.))[0-9]+(?=\.)")
_F32, _NVFP4 = FORMATS["F32"], FORMATS["NVFP4"]
# GGUF's format for the same values, and how many share a scale.
_REPACKED = {"MXFP4_PAIRS": (FORMATS["MXFP4"], 32), "NVFP4_PAIRS": (_NVFP4, 16)}
# The matrices of a layer whose `.scale` llama.cpp applies.
_SCALED = {
    **dict.fromkeys(("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe"), ""),
    **dict.fromkeys(("gemma3", "gpt-oss", "granite", "granitemoe", "llama4", "mistral3", "qwen2"), "attn_"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "attn_|ssm_|ffn_up|ffn_down"),
    "gemma4": r"attn_|ffn_gate|ffn_up|ffn_down\.",  # that of the experts' down is the router's
}


@dataclass(frozen=True)
class Part:
    """`name` is its projection's. GGUF's column j is Hugging Face's `columns[j]`."""

    name: str
    weight: Weight
    columns: np.ndarray | slice


Tensors = dict[str, Sequence[Part]]
"""A stack of experts or heads has a part for each. Any other tensor has one."""


def gguf_tensors(
    program: Program, weights: Mapping[str, Weight], architecture: Architecture, config: Config
) -> Tensors:
    """Routers, stacks and tables come from the program, which has them alike however the checkpoint stores them."""
    tensors = dict(_from_program(program))
    table = {ours: (theirs, tensor) for tensor in architecture.tensors for ours, theirs in tensor.names()}
    projections = program.projections()
    projected, tied = {each.name for each in projections}, projections[0].weight is projections[-1].weight
    for name, weight in weights.items():
        if (known := table.get(_LAYER.sub("{}", name))) is None or (tied and name == "lm_head.weight"):
            continue
        pattern, tensor = known
        module = name.removesuffix(".weight")
        # Such as the keys of a layer that shares another's.
        unused = program.causal and ".attn_" in pattern and len(weight.shape) > 1 and module not in projected
        drafts = program.causal and _layer(name) >= config["num_hidden_layers"]
        if is_stack(pattern) or pattern == TABLE or unused or drafts:
            continue
        stored = tensor.to_gguf(weight, config)
        columns = _order(weight)[np.argsort(_order(stored))] if module in projected else slice(None)
        tensors[pattern.format(_layer(name))] = [Part(module, stored, columns)]
    return dict(sorted(tensors.items(), key=lambda item: _layer(item[1][0].name)))


def is_stack(name: str) -> bool:
    return name.endswith(("_exps.weight", "_exps.bias", ".attn_k_b.weight", ".attn_v_b.weight"))


def _layer(name: str) -> int:
    return int(found[0]) if (found := _LAYER.search(name)) else -1


def _order(weight: Weight) -> np.ndarray:
    return np.arange(weight.columns) if weight.column_order is None else weight.column_order


def _from_program(program: Program) -> Iterator[tuple[str, Sequence[Part]]]:
    makers = {op.outputs[0]: op for op in program.body if isinstance(op, Weighted)}
    for op in program.body:
        if isinstance(op, Route):
            router = makers[op.inputs[0]].projections
            yield from _stack("ffn_gate_inp", router)
            if op.balance:
                biases = Weight.from_floats(f"{router[0].name}.bias", op.balance.biases)
                yield f"blk.{_layer(biases.name)}.exp_probs_b.bias", [Part(biases.name, biases, slice(None))]
        elif isinstance(op, Experts):
            gated = op.projections[0].weight is not op.projections[1].weight
            for index, part in list(enumerate(("gate", "up", "down")))[not gated :]:
                yield from _stack(f"ffn_{part}_exps", op.projections[index::3])
        elif isinstance(op, HeadLinear):
            yield from _stack("attn_k_b" if op.projections[0].name.endswith("k_b_proj") else "attn_v_b", op.projections)
        elif isinstance(op, Lookup):
            yield TABLE, [Part(op.shards[0].name, _joined(op.shards), slice(None))]


def _joined(shards: Sequence[Weight]) -> Weight:
    if len(shards) == 1:
        return shards[0]
    starts = np.cumsum([0, *(shard.rows for shard in shards)]).tolist()

    def read(start: int, stop: int) -> Bytes:
        spans = (
            (each, max(start - first, 0), min(stop - first, each.rows))
            for each, first in zip(shards, starts, strict=False)
        )
        return _bytes(np.concatenate([each.float_rows(low, high) for each, low, high in spans if low < high]))

    return Weight(shards[0].name, _F32, (starts[-1], shards[0].columns), read)


def _stack(name: str, projections: Sequence[Projection]) -> Iterator[tuple[str, Sequence[Part]]]:
    module = f"blk.{_layer(projections[0].name)}.{name}"
    yield f"{module}.weight", [Part(each.name, each.weight, slice(None)) for each in projections]
    biases = [Weight.from_floats(f"{each.name}.bias", each.bias) for each in projections if each.bias is not None]
    if biases:
        yield f"{module}.bias", [Part(bias.name, bias, slice(None)) for bias in biases]


@dataclass(frozen=True)
class Encoding:
    """`scaled`: a `.scale` tensor goes with it. `exact`: its blocks are the source's.

    `matrix`: opening the file does not read it.
    """

    format: Format
    scaled: bool = False
    exact: bool = False
    matrix: bool = False

    def apply(self, weight: Weight, importance: Floats | None) -> Weight:
        """The result's row scales, if any, are all equal."""
        if self.exact:
            return _repacked(weight)
        if self.format == _F32:
            return Weight(weight.name, _F32, weight.shape, lambda *run: _bytes(weight.float_rows(*run)))
        return quantized(weight, self.format, importance, nvfp4_scale(weight) if self.scaled else None)


def choose_encoding(parts: Sequence[Part], formats: Mapping[str, Format], takes_scale: bool) -> Encoding:
    """`formats` is the policy's choice. `takes_scale`: llama.cpp would apply a `.scale` to this tensor."""
    if (format := formats.get(parts[0].name)) is None:
        return Encoding(_F32)
    weights = [_repacked(part.weight) for part in parts]
    kept = weights[0].format
    scaled = any(weight.row_scales is not None for weight in weights)
    storable = all(weight.format == kept and _storable(weight) for weight in weights) and (takes_scale or not scaled)
    if storable and (not shrinks(weights[0], format) if format.quantized else kept == format):
        return Encoding(kept, scaled, exact=True, matrix=True)
    return Encoding(format, scaled=takes_scale and format == _NVFP4, matrix=True)


def _storable(weight: Weight) -> bool:
    scales = weight.row_scales
    one_scale = scales is None or (weight.format == _NVFP4 and bool((scales == scales[0]).all()))
    return weight.format.name in GGUF_FORMATS and weight.column_order is None and one_scale


def _bytes(values: Floats) -> Bytes:
    return np.ascontiguousarray(values).view(np.uint8)


def _repacked(weight: Weight) -> Weight:
    """Safetensors pairs neighbouring four-bit codes. GGUF pairs each with the one half a group on."""
    format, group = _REPACKED.get(weight.format.name, (None, 0))
    if format is None or weight.columns % format.block_size:
        return weight

    def read(start: int, stop: int) -> Bytes:
        blocks = weight.read(start, stop).reshape(-1, weight.format.block_bytes)
        scales, pairs = np.split(blocks, [weight.format.block_size // group], axis=1)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, group // 2)
        fields = (
            scales.reshape(-1, format.block_size // group),
            (codes[:, 0] | codes[:, 1] << 4).reshape(-1, format.block_size // 2),
        )
        return np.concatenate(fields, axis=1).reshape(stop - start, -1)

    return replace(weight, format=format, read=read)


def takes_scale(architecture: str, tensor: str) -> bool:
    return architecture in _SCALED and bool(re.match(rf"blk\.[0-9]+\.({_SCALED[architecture]})", tensor))
