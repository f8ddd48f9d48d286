"""Rounding, as the gguf library decodes it."""

import gguf
import numpy as np
import pytest

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.quantize import nvfp4_scale, quantized, target_format
from stoker.checkpoint.weight import Weight
from stoker.errors import ConfigError, ModelError

# Squared error over variance on normal weights. Rounding each group's range to the nearest code gives more.
ERRORS = {"Q8_0": 3e-5, "Q6_K": 3e-4, "Q5_K": 1.3e-3, "Q5_0": 1.75e-3, "Q4_K": 5.1e-3, "Q4_0": 7e-3, "NVFP4": 7e-3}
ERRORS |= {"Q5_1": 1.3e-3, "Q4_1": 5.4e-3, "IQ4_NL": 5.9e-3, "IQ4_XS": 6e-3}
COARSE_ERRORS = {"Q3_K": 2.2e-2, "Q2_K": 7.5e-2}
VALUES = 0.02 * np.random.default_rng(0).standard_normal((67, 768), np.float32)


def round_trip(values, name, importance=None):
    source = Weight.from_floats("w", values)
    scale = nvfp4_scale(source) if name == "NVFP4" else None
    weight = quantized(source, FORMATS[name], importance, scale)
    decoded = gguf.dequantize(weight.read(0, weight.rows), gguf.GGMLQuantizationType[name]) * (scale or 1)
    np.testing.assert_allclose(weight.floats(), decoded, rtol=0, atol=1e-6 * np.abs(values).max())
    return decoded


@pytest.mark.parametrize("name", ERRORS | COARSE_ERRORS)
@pytest.mark.parametrize("size", [1, 1e4])
def test_error_on_normal_weights(name, size):
    assert (
        np.mean((round_trip(VALUES * size, name) / size - VALUES) ** 2) / VALUES.var() < (ERRORS | COARSE_ERRORS)[name]
    )


@pytest.mark.parametrize("name", ["Q5_0", "Q4_0"])
def test_the_search_beats_the_reference_rounding(name):
    kind = gguf.GGMLQuantizationType[name]
    reference = gguf.dequantize(gguf.quantize(VALUES, kind), kind)
    assert np.sum((round_trip(VALUES, name) - VALUES) ** 2) < 0.95 * np.sum((reference - VALUES) ** 2)


@pytest.mark.parametrize("name", list(ERRORS | COARSE_ERRORS)[1:])
def test_importance_moves_error_to_other_columns(name):
    importance = np.exp(2 * np.random.default_rng(1).standard_normal(768, np.float32))
    plain, weighted = (
        np.sum((round_trip(VALUES, name, each) - VALUES) ** 2 * importance) for each in (None, importance)
    )
    assert weighted < 0.75 * plain


@pytest.mark.parametrize("name", ERRORS)
def test_awkward_blocks(name):
    row = VALUES[0, :256]
    spike = np.where(np.arange(256) == 7, 1, row)
    for values in (
        0 * row,
        0 * row + 0.5,
        0 * row - 0.5,
        np.abs(row) + 1,
        -np.abs(row) - 1,
        spike,
        row * (row > 0.04),
        row * 1e-30,
    ):
        values = values[None].astype(np.float32)
        assert np.abs(round_trip(values, name) - values).max() <= 0.17 * np.abs(values).max() + 1e-7


@pytest.mark.parametrize("name", ERRORS | COARSE_ERRORS)
def test_a_row_does_not_depend_on_its_company(name):
    weight = quantized(Weight.from_floats("w", VALUES), FORMATS[name], np.linspace(0.1, 2, 768, dtype=np.float32))
    assert np.array_equal(weight.read(0, 67), np.concatenate([weight.read(row, row + 1) for row in range(67)]))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e9])
def test_a_weight_that_cannot_be_stored_is_named(bad):
    values = VALUES.copy()
    values[-1, -1] = bad
    with pytest.raises(ModelError, match="cannot quantise w: a weight is not finite"):
        round_trip(values, "Q4_K")


def test_spellings():
    spellings = {"q4k": "Q4_K", "Q4K": "Q4_K", "4": "Q4_K", "5": "Q5_K", "6": "Q6_K", "8": "Q8_0", "NVFP4": "NVFP4"}
    assert {name: target_format(name).name for name in spellings} == spellings
    with pytest.raises(ConfigError, match=r"'q3k'; choose from q8_0, .*nvfp4"):
        target_format("q3k")


@pytest.mark.parametrize("name", COARSE_ERRORS)
@pytest.mark.parametrize("value", [0, 0.5, -0.5, 1e-30])
def test_a_constant_block_at_few_bits(name, value):
    assert np.abs(round_trip(np.full((1, 256), value, np.float32), name) - value).max() < 1e-3


@pytest.mark.parametrize(("name", "error"), [("F32", 0), ("F16", 2**-11), ("BF16", 2**-8)])
def test_floats_are_rounded_to_the_nearest(name, error):
    np.testing.assert_allclose(round_trip(VALUES, name), VALUES, rtol=error, atol=2**-25)


@pytest.mark.parametrize("name", ["F16", "IQ4_XS"])
@pytest.mark.parametrize("bad", [np.nan, -1e9])
def test_no_format_stores_a_weight_out_of_range(name, bad):
    with pytest.raises(ModelError, match="cannot quantise w: a weight is not finite"):
        round_trip(np.full((1, 256), bad, np.float32), name)


def test_llama_cpps_names():
    formats = {"q4_k_m": "Q4_K", "Q3_K": "Q3_K", "iq4_xs": "IQ4_XS", "f16": "F16", "MXFP4_MOE": "MXFP4"}
    assert {name: target_format(name).format.name for name in formats} == formats
    assert target_format("Q4_K_M").name != target_format("q4_k").name  # it is part of a model's identity
    with pytest.raises(ConfigError, match="'IQ3_M', which llama-quantize writes and stoker does not"):
        target_format("IQ3_M")
