"""Checkpoints that are already quantised, or multimodal."""

import numpy as np
import pytest
import torch

from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.quantized import mixed_qwen
from tests.checkpoint.quantized.schemes import SCHEMES, save, under
from tests.checkpoint.quantized.test_mixed_qwen import write
from tests.checkpoint.quantized.test_models import config_of
from tests.tiny import random_tokens
from tests.tools.quantize.samples import convert, llama_cpp_logits, our_logits, relative_error, save_wide


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("modelopt-nvfp4", "NVFP4"),
        ("compressed-nvfp4", "NVFP4"),
        ("compressed-mxfp4", "MXFP4"),
        ("fp8-block-f32", "Q8_0"),
        ("modelopt-fp8-channel", "Q8_0"),
        ("gptq-desc-act", "Q8_0"),
    ],
)
def test_fp4_is_kept_exactly_and_the_rest_is_rounded(tmp_path, name, stored):
    tensors, scheme, module = save_wide(tmp_path).state_dict(), SCHEMES[name], "model.layers.0.self_attn.k_proj"
    torch.manual_seed(0)
    parts, values = scheme.module(*tensors.pop(f"{module}.weight").shape)
    save(tmp_path, tensors | under(module, parts), scheme.settings, config_of(tmp_path))
    weight = open_checkpoint(str(convert(tmp_path, "q8_0", tmp_path / "out.gguf"))).weights[f"{module}.weight"]
    assert weight.format.name == stored
    tolerance = 1 / 250 if stored == "Q8_0" else 1e-6
    np.testing.assert_allclose(weight.floats(), values, rtol=0, atol=tolerance * float(values.abs().max()))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    torch.manual_seed(0)
    write(folder, mixed_qwen.SMALL)
    return folder, convert(folder, "q8_0", folder / "out.gguf")


def test_the_mixed_nvfp4_qwen(mixed):
    folder, path = mixed
    assert open_checkpoint(str(path)).weights["model.layers.0.mlp.experts.up_proj"].format.name == "NVFP4"
    assert relative_error(our_logits(path, random_tokens(30)), our_logits(folder, random_tokens(30))) < 0.1


@pytest.mark.slow
def test_llama_cpp_runs_the_mixed_nvfp4_qwen(mixed):
    tokens, theirs = llama_cpp_logits(mixed[1], "The quick brown fox")
    assert relative_error(our_logits(mixed[1], tokens)[-1], theirs) < 0.1
