"""One row for each `quant_method`: from its options, how its modules are joined."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stoker.checkpoint.checkpoint import MTP, OTHER_MODELS
from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.quantized import auto_round, compressed_tensors, int4
from stoker.checkpoint.quantized.fp4 import modelopt_nvfp4, stacked_mxfp4, stacked_nvfp4
from stoker.checkpoint.quantized.fp8 import fp8, modelopt_fp8, mxfp8
from stoker.checkpoint.quantized.parts import Joiners, Options, Parts
from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError

_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "FP8_BLOCK_SCALES",
    "MXFP8",
)
_TABLE_SHARD = re.compile(r"(?P<table>.*)\.shard_\d+\.weight")
log = logging.getLogger("stoker")
# For kernels that round activations or the KV cache with scales fixed in advance. Ours do not.
_UNUSED_SCALES = {"input_global_scale", "activation_scale", "k_bias", "v_bias"} | {
    f"{what}_{term}" for what in ("input", "output", "k", "v", "q", "kv", "prob") for term in ("scale", "zero_point")
}


def _modelopt(options: Options) -> Joiners:
    """Each module's tensors say how it is stored, which `config_groups` does not always do truly."""
    if options.get("quantization"):
        options = options.section("quantization")
    layers = options.sections("quantized_layers")
    if options.get("quant_algo"):  # there is none if only the KV cache is quantised
        options.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION"))
    for layer in layers:
        layer.choice("quant_algo", _MODELOPT_ALGORITHMS)
    for each in (options, *layers):
        each.refuse("pre_quant_scale", "has_zero_point", "weight_scale_encoding")
        if "NVFP4" in str(each.get("quant_algo")).upper():
            each.choice("group_size", [16], 16)
    return {("weight", "U8"): modelopt_nvfp4, ("weight", "F8_E4M3"): modelopt_fp8, **_inkling(options)}


def _inkling(_: Options) -> Joiners:
    """Only hf_quant_config.json names this method. The config.json beside it claims ModelOpt's NVFP4."""
    joins = {"U8": stacked_nvfp4, "F8_E4M3": mxfp8}
    return {(stack, type): partial(joins[type], stack) for stack in ("w13_weight", "w2_weight") for type in joins}


def _fp8(options: Options) -> Joiners:
    options.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    options.choice("expert_dtype", ["fp8"], "fp8")
    return {("weight", "F8_E4M3"): partial(fp8, [options.block("weight_block_size")])}


def _mxfp4(_: Options) -> Joiners:
    return {(f"{name}_blocks", "U8"): partial(stacked_mxfp4, name) for name in ("gate_up_proj", "down_proj")}


_HASH_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")  # integers, but no codes
_METHODS: dict[str, Callable[[Options], Joiners]] = {
    "awq": int4.awq_joiners,
    "compressed-tensors": compressed_tensors.joiners,
    "auto-round": auto_round.joiners,
    "fp8": _fp8,
    "gptq": int4.gptq_joiners,
    "inkling2": _inkling,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
    "mxfp4": _mxfp4,
}


def joiners_for(settings: object) -> Joiners:
    options = Options(settings)
    unnamed = "modelopt" if options.get("quantization") or options.get("quant_algo") else None
    return _METHODS[options.choice("quant_method", list(_METHODS), unnamed)](options)


def join_modules(stored: dict[str, Weight], joiners: Joiners) -> dict[str, Weight]:
    """Empties `stored`. Other models' tensors are passed on as they are, but for an MTP head's."""
    head = {name: stored.pop(name) for name in list(stored) if MTP.match(name)}
    others = {name: stored.pop(name) for name in list(stored) if OTHER_MODELS.match(name)}
    weights, unused = _join(stored, joiners)
    if unused:
        log.info("Scales   the checkpoint's %d activation and KV-cache scales are not used", unused)
    try:
        head, _ = _join(dict(head), joiners)
    except ModelError:  # the model is whole without it, and its codes must not pass for values
        head = {name: weight for name, weight in head.items() if weight.format.name in FLOAT_FORMATS}
    return weights | others | head


def _join(stored: dict[str, Weight], joiners: Joiners) -> tuple[dict[str, Weight], int]:
    """Also counts the scales that are not used."""
    _share_table_scales(stored)
    weights, unused = {}, 0
    for name in list(stored):
        module, _, part = name.rpartition(".")
        if name not in stored:
            continue
        if module.endswith("embeddings") and part in ("position_ids", "token_type_ids"):  # BERT's constants
            del stored[name]
        elif joiners and part in _UNUSED_SCALES:
            del stored[name]
            unused += 1
        elif join := joiners.get((part, stored[name].format.name)):
            joined = join(Parts(stored, module))
            if joined.name in stored or joined.name in weights:
                raise ModelError(f"the tensor {joined.name} is stored both quantised and not")
            weights[joined.name] = joined
    for name in list(stored):
        weight = weights[name] = stored.pop(name)
        if weight.format.name not in FLOAT_FORMATS and not name.endswith(_HASH_CONSTANTS):
            raise _stray(weight, joiners)
    return weights, unused


def _share_table_scales(stored: dict[str, Weight]) -> None:
    """A table in shards has one scale for the whole tensor, which becomes each shard's own."""
    shards = [shard for name in stored if (shard := _TABLE_SHARD.fullmatch(name))]
    for table in {shard["table"] for shard in shards}:
        for ending in ("_scale", "_scale_2"):
            if scale := stored.pop(f"{table}.weight{ending}", None):
                names = (shard[0] + ending for shard in shards if shard["table"] == table)
                for name in names:
                    if name in stored:
                        raise ModelError(f"the tensor {name} is stored beside {scale.name}, which scales every shard")
                    stored[name] = replace(scale, name=name)


def _stray(weight: Weight, joiners: Joiners) -> ModelError:
    known = ", ".join(f"{type} {part}" for part, type in joiners)
    why = f"its quantisation's modules have {known}" if joiners else "the config has no quantization_config"
    return ModelError(f"the tensor {weight.name} has type {weight.format.name}, but {why}")
