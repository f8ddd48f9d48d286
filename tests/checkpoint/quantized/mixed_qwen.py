"""Random checkpoints laid out as nvidia/Qwen3.6-35B-A3B-NVFP4 is."""

import functools
import itertools
import json
from collections.abc import Iterator

import safetensors.torch
import tokenizers
import torch

from tests.checkpoint.quantized.schemes import fp8, modelopt_nvfp4, under

REAL = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SMALL = {name: value // 4 for name, value in REAL.items()} | {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 4,  # all, so that rounding cannot change which are chosen
}
LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_ALGORITHMS = {fp8: {"quant_algo": "FP8"}, modelopt_nvfp4: {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
_TEXT = "model.language_model"
_PATTERN_ROWS = 1024


def _layer(sizes, kind) -> Iterator[tuple]:
    """(module or tensor, how it is quantised, shape)"""
    width, size = sizes["hidden_size"], sizes["head_dim"]
    for norm in ("input_layernorm", "post_attention_layernorm"):
        yield f"{norm}.weight", None, (width,)
    if kind == "full_attention":
        queries, keys = sizes["num_attention_heads"] * size, sizes["num_key_value_heads"] * size
        for letter, shape in zip(
            "qkvo", [(2 * queries, width), (keys, width), (keys, width), (width, queries)], strict=True
        ):
            yield f"self_attn.{letter}_proj", fp8, shape
        for letter in "qk":
            yield f"self_attn.{letter}_norm.weight", None, (size,)
    else:
        heads, size = sizes["linear_num_value_heads"], sizes["linear_value_head_dim"]
        channels = 2 * sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"] + heads * size
        yield "linear_attn.in_proj_qkv", fp8, (channels, width)
        yield "linear_attn.in_proj_z", fp8, (heads * size, width)
        yield "linear_attn.out_proj", fp8, (width, heads * size)
        plain = {"in_proj_a.weight": (heads, width), "in_proj_b.weight": (heads, width), "norm.weight": (size,)}
        plain |= {"conv1d.weight": (channels, 1, 4), "A_log": (heads,), "dt_bias": (heads,)}
        yield from ((f"linear_attn.{name}", None, shape) for name, shape in plain.items())
    yield "mlp.gate.weight", None, (sizes["num_experts"], width)
    yield "mlp.shared_expert_gate.weight", None, (1, width)
    inner = sizes["moe_intermediate_size"]
    for expert in ("shared_expert", *(f"experts.{index}" for index in range(sizes["num_experts"]))):
        for part, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            yield f"mlp.{expert}.{part}_proj", modelopt_nvfp4, shape


def shards(sizes, layer_types=LAYER_TYPES):
    width, table = sizes["hidden_size"], (sizes["vocab_size"], sizes["hidden_size"])
    for index, kind in enumerate(layer_types):
        yield [(f"{_TEXT}.layers.{index}.{name}", *rest) for name, *rest in _layer(sizes, kind)]
    yield [(f"{_TEXT}.embed_tokens.weight", None, table), (f"{_TEXT}.norm.weight", None, (width,))]
    extras = ["model.visual.blocks.0.attn.qkv.weight", "model.visual.merger.linear_fc1.weight", "mtp.fc.weight"]
    extras += ["mtp.layers.0.mlp.experts.gate_up_proj", "mtp.layers.0.self_attn.q_proj.weight"]
    yield [("lm_head", modelopt_nvfp4, table), *((name, None, (8, 8)) for name in extras)]


def _random(name, quantize, shape):
    """The tensors, and the decoded values by the name that they would have unquantised."""
    if quantize:
        tensors, values = quantize(*shape)
        return under(name, tensors), {f"{name}.weight": values}
    values = (0.1 * torch.randn(shape) + name.endswith("linear_attn.norm.weight")).bfloat16()
    return {name: values}, {name: values.float()}


@functools.cache
def _pattern(quantize, shape):
    return _random("m", quantize, (min(shape[0], _PATTERN_ROWS), *shape[1:]))[0]


def _repeated(name, quantize, shape):
    rows = torch.arange(shape[0]) % _PATTERN_ROWS
    pattern = _pattern(quantize, shape).items()
    return {name + part[1:]: each[rows] if each.ndim else each.clone() for part, each in pattern}, {}


def write_weights(folder, sizes, *, decode):
    """Returns the decoded weights if asked to. Otherwise rows repeat, which is far quicker."""
    index, decoded, groups = {}, {}, list(shards(sizes))
    for number, group in enumerate(groups, 1):
        file, tensors = f"model-{number:05}-of-{len(groups):05}.safetensors", {}
        for stored, values in itertools.starmap(_random if decode else _repeated, group):
            tensors |= stored
            decoded |= values
        safetensors.torch.save_file(tensors, folder / file)
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return decoded


def write_settings(folder, sizes, layer_types=LAYER_TYPES):
    """Returns the text model's."""
    first_special = sizes["vocab_size"] - len(SPECIAL)
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    text = sizes | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "attention_bias": False,
        "hidden_act": "silu",
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "mtp_num_hidden_layers": 1,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10] if sizes["head_dim"] == 256 else [3, 3, 2]},
        "bos_token_id": first_special,
        "eos_token_id": first_special,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    }
    layers = {
        name.partition(".experts.")[0] + ".experts" if ".experts." in name else name: _ALGORITHMS[quantize]
        for name, quantize, _ in itertools.chain(*shards(sizes, layer_types))
        if quantize
    }
    groups = {}
    for number, (bits, algorithm) in enumerate(zip((8, 4), _ALGORITHMS.values(), strict=True)):
        numbers = {"dynamic": False, "num_bits": bits, "type": "float"} | ({"group_size": 16} if bits == 4 else {})
        targets = [name for name in layers if layers[name] == algorithm]
        groups[f"group_{number}"] = {"input_activations": numbers, "weights": numbers, "targets": targets}
    mixed, ignored = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, ["mtp.layers.0*", "mtp*"]
    producer = {"producer": {"name": "modelopt", "version": "0.37.0"}}
    files = {
        "config.json": {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": {"model_type": "qwen3_5_moe_vision", "depth": 27, "hidden_size": 1152},
            "quantization_config": mixed
            | producer
            | {"config_groups": groups, "ignore": ignored, "quant_method": "modelopt"},
        },
        "hf_quant_config.json": producer
        | {"quantization": mixed | {"kv_cache_quant_algo": "FP8", "exclude_modules": ignored}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return text


def write_tokenizer(folder, vocab_size, template):
    """Bytes, their pairs, then their triples, since a tokenizer of the real size takes its share of the memory."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(alphabet, alphabet))
    triples = ((a + b, c) for a, b in pairs for c in alphabet)
    merges = list(itertools.islice(itertools.chain(pairs, triples), vocab_size - len(alphabet) - len(SPECIAL)))
    vocab = {piece: index for index, piece in enumerate([*alphabet, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
