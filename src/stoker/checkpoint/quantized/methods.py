"""One row for each `quant_method`: from its options, how its modules are joined."""

from collections.abc import Callable
from functools import partial

from stoker.checkpoint.quantized import awq, compressed_tensors, gptq
from stoker.checkpoint.quantized.fp4 import modelopt_nvfp4, stacked_mxfp4
from stoker.checkpoint.quantized.fp8 import fp8
from stoker.checkpoint.quantized.options import Options
from stoker.checkpoint.quantized.parts import Joiners

_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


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
        each.refuse("pre_quant_scale", "has_zero_point")
        if "NVFP4" in str(each.get("quant_algo")).upper():
            each.choice("group_size", [16], 16)
    return {("weight", "U8"): modelopt_nvfp4, ("weight", "F8_E4M3"): partial(fp8, [(128, 128)])}


def _fp8(options: Options) -> Joiners:
    options.choice("fmt", ["e4m3"], "e4m3")
    options.choice("expert_dtype", ["fp8"], "fp8")
    return {("weight", "F8_E4M3"): partial(fp8, [options.block("weight_block_size")])}


def _mxfp4(_: Options) -> Joiners:
    return {(f"{name}_blocks", "U8"): partial(stacked_mxfp4, name) for name in ("gate_up_proj", "down_proj")}


_METHODS: dict[str, Callable[[Options], Joiners]] = {
    "awq": awq.joiners,
    "compressed-tensors": compressed_tensors.joiners,
    "fp8": _fp8,
    "gptq": gptq.joiners,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
    "mxfp4": _mxfp4,
}


def joiners_for(settings: object) -> Joiners:
    options = Options(settings)
    unnamed = "modelopt" if options.get("quantization") or options.get("quant_algo") else None
    return _METHODS[options.choice("quant_method", list(_METHODS), unnamed)](options)
