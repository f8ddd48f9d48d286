import json
import math
import os
import subprocess
import sys
from functools import cache

import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.errors import ConfigError
from stoker.llm import bundle as opening
from tests.checkpoint.quantized import mixed_qwen
from tests.checkpoint.quantized.schemes import fp8
from tests.tiny import save_tiny

GIB = 1 << 30
_ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}


def stored(name, quantize, shape):
    if not quantize:
        return {name: ("BF16", shape)}
    parts = {"weight": ("F8_E4M3", shape), "weight_scale": ("F32", ())}
    if quantize is not fp8:
        codes, scales = ((shape[0], shape[1] // each) for each in (2, 16))
        parts = {"weight": ("U8", codes), "weight_scale": ("F8_E4M3", scales), "weight_scale_2": ("F32", ())}
    return {f"{name}.{part}": value for part, value in (parts | {"input_scale": ("F32", ())}).items()}


def write_sparse_35b(folder):
    """All 40 layers, in files that take no room."""
    layer_types = mixed_qwen.LAYER_TYPES * 10
    mixed_qwen.write_settings(folder, mixed_qwen.REAL, layer_types)
    for number, group in enumerate(mixed_qwen.shards(mixed_qwen.REAL, layer_types)):
        header, end = {}, 0
        for module in group:
            for name, (dtype, shape) in stored(*module).items():
                start, end = end, end + _ITEM_BYTES[dtype] * math.prod(shape)
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text, path = json.dumps(header).encode(), folder / f"model-{number:05}.safetensors"
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.slow
def test_the_35b_fits_an_8_gb_card_under_wsl(tmp_path, monkeypatch):
    write_sparse_35b(tmp_path)
    monkeypatch.setattr(opening, "open_headers", cache(opening.open_headers))  # they have 124,000 tensors
    machine = ["--vram", "6.92GiB", "--ram", "39.17GiB", "--wsl", "--capability", "8.9"]
    tuned = ["--memory-ratio", "0.87", "--moe-strategy", "hybrid", "--max-running-requests", "1"]
    for flags in ([], [*tuned, "--kv-reserve-tokens", "65536"]):
        whole = json.loads(plan(tmp_path, *machine, "--max-model-len", "65536", *flags, "--json"))
        placement, (card, ram) = whole["placement"], whole["budgets"]
        assert placement["stages"] == [{"device": "cuda:0", "backend": "torch", "layers": {"start": 0, "stop": 40}}]
        assert placement["memory"]["context"] == 65536
        assert card["items"]["KV cache"] == pytest.approx(1.25 * GIB, rel=0.01)
        assert ram["items"]["experts"] == pytest.approx(16.93 * GIB, rel=0.01)
        assert whole["expert_slots"] >= 858
        assert placement["step_tokens"] >= 2048
        assert card["spare"] == int(6.92 * GIB) - sum(card["items"].values()) >= 0.75 * GIB
        assert 15 * GIB < placement["experts"]["pinned_bytes"] <= 15.67 * GIB


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return folder


def test_a_plan_for_another_machine_is_printed(tiny):
    text = plan(tiny, "--vram", "2GiB,2GiB", "--capability", "7.0", "--device-map", "0:1;1:1", "--ram", "8GiB")
    assert "torch in float16 on cuda:1" in text
    assert "for layers 1 to 1" in text
    assert text.count("KV cache") == 2
    assert "8.00 GiB free" in text
    assert "kernels on" in plan(tiny, "--vram", "0")


@pytest.mark.parametrize("flags", [["--vram", "8"], ["--ram", "lots"], ["--capability", "8.9"]])
def test_a_badly_described_machine_is_refused(tiny, flags):
    with pytest.raises(ConfigError, match=flags[0]):
        plan(tiny, *flags)


def test_neither_a_plan_nor_a_model_on_the_cpu_imports_torch(tiny):
    code = f"""
import sys, stoker
from stoker.cli import app
app(["plan", {str(tiny)!r}, "--vram", "8GiB"], standalone_mode=False)
stoker.LLM({str(tiny)!r}, device="auto").close()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
