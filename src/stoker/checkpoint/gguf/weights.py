"""GGUF tensors under Hugging Face's names, in its row order and with its values."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.config import DRAFT_LAYERS, ROPE_DIVISORS
from stoker.checkpoint.gguf.schema import Architecture
from stoker.checkpoint.gguf.transforms import Config
from stoker.checkpoint.weight import Weight

_LAYER = re.compile(r"(?<=^blk\.)[0-9]{1,9}(?=\.)")


def translate_weights(
    file: File, architecture: Architecture, config: Config, stored: Mapping[str, Weight]
) -> dict[str, Weight]:
    """A tensor that the table lacks keeps its name, for the model to refuse."""
    table = {theirs: (ours, tensor) for tensor in architecture.tensors for ours, theirs in tensor.names()}
    weights = {}
    for name, weight in _unfused(file, config, _with_scales(file, stored)).items():
        layer = _LAYER.search(name)
        drafts = layer and 0 <= int(layer[0]) - config["num_hidden_layers"] < config.get(DRAFT_LAYERS, 0)
        if name == ROPE_DIVISORS or drafts:
            continue
        if known := table.get(_LAYER.sub("{}", name)):
            pattern, tensor = known
            try:
                weight = tensor.from_gguf(weight, config)
            except ValueError as error:
                raise file.error(f"tensor {name} {error}") from None
            name = pattern.format(layer[0] if layer else "")
        if name in weights:
            raise file.error(f"two tensors stand for {name}")
        weights[name] = replace(weight, name=name)
    return weights


def _unfused(file: File, config: Config, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """An attention layer's `attn_qkv` holds its queries, keys and values in turn. DeltaNet's stays whole."""
    weights, size = dict(stored), config["num_key_value_heads"] * config["head_dim"]
    for name, fused in stored.items():
        block, found, role = name.partition(".attn_qkv.")
        if not found or f"{block}.attn_output.weight" not in stored:
            continue
        if len(fused.shape) > 2 or (queries := fused.shape[0] - 2 * size) <= 0:
            raise file.error(f"tensor {name} has shape {list(fused.shape)}, unfit for keys and values of {size} each")
        del weights[name]
        for letter, first, count in (("q", 0, queries), ("k", queries, size), ("v", queries + size, size)):
            if (part := f"{block}.attn_{letter}.{role}") in stored:
                raise file.error(f"two tensors stand for {part}")
            if len(fused.shape) == 1:
                weights[part] = Weight.from_floats(part, fused.floats()[first : first + count])
            else:
                weights[part] = fused.slice_rows(first, count)
    return weights


def _with_scales(file: File, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """`X.scale` multiplies `X.weight`, or each expert in it. `X.input_scale` is for 4-bit activations."""
    weights = dict(stored)
    for name, scale in stored.items():
        module, _, role = name.rpartition(".")
        weight = stored.get(f"{module}.weight")
        if weight is None or role not in ("scale", "input_scale"):
            continue
        del weights[name]
        if role == "scale":
            count = weight.shape[0] if len(weight.shape) == 3 else 1
            if scale.shape != (count,):
                raise file.error(f"tensor {name} has shape {list(scale.shape)}, not [{count}]")
            weights[weight.name] = replace(weight, row_scales=np.repeat(scale.floats(), weight.rows // count))
    return weights
