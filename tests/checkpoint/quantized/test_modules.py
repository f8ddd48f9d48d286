import json
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stoker.checkpoint.files import File
from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.builders import refusal
from tests.checkpoint.quantized.schemes import (
    SCHEMES,
    assert_same_values,
    compressed,
    decode_mxfp4_stack,
    random_bytes,
    save,
    under,
)


def open_module(folder, name, rows=200, columns=512):
    tensors, values = SCHEMES[name].module(rows, columns)
    weights = open_checkpoint(save(folder, under("m", tensors), SCHEMES[name].settings)).weights
    assert list(weights) == ["m.weight"]
    return weights["m.weight"], values


@pytest.mark.parametrize("name", SCHEMES)
def test_a_module_becomes_one_packed_weight(tmp_path, name):
    weight, values = open_module(tmp_path, name)
    assert (weight.name, weight.shape, weight.format.name) == ("m.weight", (200, 512), SCHEMES[name].format)
    assert_same_values(weight.floats(), values)
    runs = [(0, 1), (3, 5), (7, 9), (16, 32), (45, 131), (127, 200), (199, 200)]
    with ThreadPoolExecutor(3) as pool:
        for (start, stop), ours in zip(runs, pool.map(lambda run: weight.float_rows(*run), runs), strict=True):
            assert_same_values(ours, values[start:stop])


@pytest.mark.parametrize("name", ["compressed-int4-reordered", "modelopt-nvfp4"])
def test_an_odd_number_of_rows(tmp_path, name):
    weight, values = open_module(tmp_path, name, rows=13)
    assert_same_values(weight.floats(), values)


def test_stacked_mxfp4(tmp_path):
    blocks, scales = random_bytes(3, 10, 4, 16), 100 + random_bytes(3, 10, 4) % 40
    tensors = {"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}
    weights = open_checkpoint(save(tmp_path, tensors, {"quant_method": "mxfp4"})).weights
    assert {name: weight.shape for name, weight in weights.items()} == {"e.down_proj_blocks": (3, 10, 128)}
    values = decode_mxfp4_stack(blocks, scales)
    assert_same_values(weights["e.down_proj_blocks"].floats(), values)
    assert_same_values(weights["e.down_proj_blocks"].float_rows(12, 17), values[1, 2:7])


def test_bf16_scales_too_small_for_f16_lose_nothing(tmp_path):
    scheme = SCHEMES["compressed-int4"]
    tensors, values = scheme.module(16, 128)
    tensors["weight_scale"] *= 2.0**-17
    weights = open_checkpoint(save(tmp_path, under("m", tensors), scheme.settings)).weights
    assert_same_values(weights["m.weight"].floats(), values * 2.0**-17)


def test_settings_beside_the_config_or_inside_its_text_part(tmp_path, caplog):
    tensors, values = SCHEMES["modelopt-nvfp4"].module(16, 64)
    tensors = under("m", tensors | {"k_scale": torch.ones(1)}) | {"mtp.fc.weight": random_bytes(2, 3)}
    inside = {"text_config": {"quantization_config": SCHEMES["modelopt-nvfp4"].settings}}
    assert_same_values(open_checkpoint(save(tmp_path, tensors, None, inside)).weights["m.weight"].floats(), values)

    beside = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    caplog.clear()
    with caplog.at_level(logging.INFO, "stoker"):
        weight = open_checkpoint(save(tmp_path, tensors, None)).weights["m.weight"]
    assert_same_values(weight.floats(), values)
    assert weight.row_scales.strides == (0,)
    assert ["2 activation and KV-cache scales are not used" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["awq-128", "gptq-desc-act"])
@pytest.mark.parametrize("rows_read", [1024, 512])
def test_a_transposed_tensor_is_read_once_and_let_go(tmp_path, monkeypatch, name, rows_read):
    weight, _ = open_module(tmp_path, name, rows=1024, columns=1024)
    sizes, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, offset, size: sizes.append(size) or read(file, offset, size))
    tracemalloc.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda start: len(weight.read(start, start + 32)), range(0, rows_read, 32)))
        while_readers_live = tracemalloc.get_traced_memory()[0]
    afterwards = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(sizes) == 3
    assert (while_readers_live if rows_read == 1024 else afterwards) < weight.nbytes / 4


def amended(name, **changes):
    return SCHEMES[name].settings | changes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported; supported: awq, compressed"),
        ({"bits": 4, "group_size": 64}, "quant_method None is not supported"),
        (["awq"], "quantization_config must be an object"),
        (amended("awq-128", bits=8), "bits 8 is not supported; supported: 4"),
        (amended("awq-128", version="gemv"), "version 'gemv' is not supported; supported: gemm"),
        (amended("awq-128", zero_point=False), "zero_point False"),
        (amended("awq-128", group_size=48), "group_size 48 is not supported; supported: multiples of 32, and -1"),
        (amended("awq-128", group_size="128"), "group_size '128'"),
        (amended("gptq-128", bits=3), "bits 3"),
        (amended("gptq-128", checkpoint_format="marlin"), "'marlin' is not supported; supported: gptq, gptq_v2"),
        (amended("gptq-128", dynamic={"+:.*mlp.*": {"bits": 8}}), "bits 8"),
        (amended("gptq-128", rotation="hadamard"), "rotation 'hadamard'"),
        (amended("fp8-block-f32", fmt="e5m2"), "fmt 'e5m2'"),
        (amended("fp8-block-f32", weight_block_size=[1, 32]), "weight_block_size [1, 32]"),
        (amended("modelopt-nvfp4", quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ' is not supported; supported: NVFP4, W4A16"),
        (amended("modelopt-nvfp4", pre_quant_scale=True), "pre_quant_scale True"),
        (amended("modelopt-nvfp4", group_size=32), "group_size 32"),
        (amended("modelopt-nvfp4", quantized_layers={"m": {"quant_algo": "MXFP6"}}), "quant_algo 'MXFP6'"),
        (
            amended("modelopt-nvfp4", quantized_layers={"m": {"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}}),
            "'csf'",
        ),
        (amended("compressed-nvfp4", transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "hadamard"),
        (amended("compressed-nvfp4", sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (amended("compressed-nvfp4", config_groups=[]), "config_groups must be an object"),
        (compressed("marlin-24", type="int", num_bits=8), "format 'marlin-24' is not supported; supported:"),
        (compressed("pack-quantized", type="int", num_bits=2), "'int2' is not supported; supported: float8, float4"),
        (compressed("int-quantized", type="int", num_bits=8, symmetric=False), "symmetric False"),
        (amended("auto-round-gptq", bits=2), "bits 2 is not supported; supported: 4, 8"),
        (amended("auto-round-gptq", extra_config={"m": {"bits": 3}}), "bits 3"),
        (amended("auto-round-gptq", data_type="mx_fp"), "data_type 'mx_fp'"),
        (amended("auto-round-gptq", packing_format="auto_round:fp8"), "packing_format 'auto_round:fp8'"),
        (amended("auto-round-gptq", rotation_config={"block_size": 32}), "rotation_config {'block_size': 32}"),
        (amended("auto-round-gptq", spinquant_config={"r1": True}), "spinquant_config"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "symmetric False"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, settings, expected):
    assert expected in refusal(open_checkpoint, save(tmp_path, {"a": torch.ones(1)}, settings))


@pytest.mark.parametrize("name", SCHEMES)
def test_every_part_is_required_and_its_shape_is_checked(tmp_path, name):
    scheme = SCHEMES[name]
    tensors = scheme.module(256, 256)[0]
    for part in tensors.keys() - {"input_scale", "input_global_scale", "activation_scale"}:
        wrong = torch.zeros(3, 5, dtype=torch.uint8).repeat(1, tensors[part].itemsize).view(tensors[part].dtype)
        if part != "weight":  # its shape is the module's, which the model checks
            message = refusal(open_checkpoint, save(tmp_path, under("m", tensors | {part: wrong}), scheme.settings))
            assert "the tensor m." in message
        if part != "weight" and (part != "g_idx" or scheme.settings["desc_act"]):
            rest = {key: tensor for key, tensor in tensors.items() if key != part}
            assert "the tensor m." in refusal(open_checkpoint, save(tmp_path, under("m", rest), scheme.settings))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("modelopt-nvfp4", {"weight_scale": torch.ones(16, 8)}, "m.weight_scale has type F32; supported: F8_E4M3"),
        ("modelopt-nvfp4", {"weight_scale_2": torch.tensor(torch.nan)}, "m.weight_scale_2 is nan"),
        ("modelopt-nvfp4", {"weight": random_bytes(16, 24)}, "48 columns; its format needs a multiple of 32"),
        ("modelopt-nvfp4", {"weight": random_bytes(2, 16, 64)}, "its quantisation implies a matrix"),
        ("modelopt-nvfp4", {"qweight": random_bytes(2)}, "m.qweight has type U8, but its quantisation's modules have"),
        ("compressed-nvfp4", {"weight_global_scale": torch.zeros(1)}, "is a divisor, but is zero"),
        ("compressed-nvfp4", {"weight": torch.ones(16, 128)}, "m.weight is stored both quantised and not"),
        ("compressed-int4", {"weight_scale": torch.full((16, 1), 256.0).bfloat16()}, "holds a scale of 256"),
        ("auto-round-int8", {"qzeros": torch.zeros(1, 4, dtype=torch.int32)}, "supported: symmetric int8"),
        ("gptq-desc-act", {"g_idx": torch.zeros(128, dtype=torch.int32)}, "does not put 32 columns in each group"),
    ],
)
def test_a_damaged_module(tmp_path, name, changes, expected):
    path = save(tmp_path, under("m", SCHEMES[name].module(16, 128)[0] | changes), SCHEMES[name].settings)
    assert expected in refusal(lambda: open_checkpoint(path).weights["m.weight"].floats())


def test_codes_without_settings(tmp_path):
    path = save(tmp_path, under("m", SCHEMES["fp8-block-f32"].module(16, 128)[0]), None)
    assert "m.weight has type F8_E4M3, but the config has no quantization_config" in refusal(open_checkpoint, path)


def test_gptq_zero_points_of_zero_and_empty_biases(tmp_path):
    tensors, values = SCHEMES["gptq-v2"].module(64, 4096)
    assert (tensors["qzeros"] & 15 == 0).any()
    tensors["qzeros"] -= 0x11111111  # how GPTQModel turns version 2 into version 1
    both = under("a", tensors | {"bias": torch.zeros(64)})
    both |= under("b", {part: tensor.clone() for part, tensor in tensors.items()} | {"bias": torch.ones(64)})
    weights = open_checkpoint(save(tmp_path, both, amended("gptq-v2", checkpoint_format="gptq"))).weights
    assert weights.keys() == {"a.weight", "b.weight", "b.bias"}
    np.testing.assert_array_equal(weights["a.weight"].floats(), values)
