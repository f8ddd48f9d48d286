"""A real model, rounded and saved by compressed-tensors, and read back by transformers."""

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support import SMOL
from tests.tiny import open_runner, oracle_logprobs, run_alone

TEXT = (
    "A steam locomotive burns coal to boil water, and the steam drives pistons that turn its wheels. The fireman "
    "shovels fuel into the firebox and watches the gauges, while the driver looks ahead for signals. On a steep "
    "hill the engine may use twice as much water as on the level, so the crew must plan where they will stop."
)


def round_to_nearest(layer):
    settings = layer.quantization_scheme.weights
    groups = layer.weight.reshape(len(layer.weight), -1, settings.group_size or layer.in_features)
    least, most, divisor = groups.amin(-1), groups.amax(-1), None
    if hasattr(layer, "weight_global_scale"):
        divisor = layer.weight_global_scale.copy_(generate_gparam(least.min(), most.max()))
    scales, zeros = calculate_qparams(least, most, settings, divisor)
    layer.weight_scale.copy_(scales)
    if not settings.symmetric:
        layer.weight_zero_point.copy_(zeros)


def save_rounded(folder, preset):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64  # the model is 576 wide
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    with torch.no_grad():
        for layer in model.modules():
            if hasattr(layer, "quantization_scheme"):
                round_to_nearest(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "FP8_DYNAMIC", "W4A16", "W4A16_ASYM"])
def test_we_predict_as_transformers_does_from_the_same_files(tmp_path, preset):
    save_rounded(tmp_path, preset)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoding).float()
    theirs = oracle_logprobs(model, tokens)
    ours = torch.from_numpy(run_alone(open_runner(tmp_path)[1], tokens)).log_softmax(-1).numpy()
    divergence = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
    print(f"{preset}: KL divergence {divergence:.5f}")
    assert divergence < 0.01  # transformers rounds the decoded weights to BF16, and we round activations to int8
