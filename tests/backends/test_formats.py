"""Every stored format on every instruction set, against decoders that we did not write."""

import functools
import re

import gguf
import numpy as np
import pytest
import torch

from stoker import _native
from stoker.checkpoint.formats import FORMATS, GGUF_FORMATS
from stoker.checkpoint.weight import Weight
from stoker.graph.packing import Packer
from stoker.graph.program import Projection
from tests.checkpoint.quantized.schemes import (
    F8,
    decode_fp4,
    decode_fp8,
    decode_groups,
    decode_mxfp4_stack,
    decode_packed_int4,
)
from tests.support import ROOT

ROWS, COLUMNS, TOKENS = 37, 1280, 300  # a ragged last panel, and more than one widened run of columns
EXTREME_BYTES = [0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88]
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Where a block has F16 fields, if not one at its start.
HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "IQ1_M": [],
}
# These move part of each code into the offset, which rounds once more.
ROUNDED = {"Q5_1", "Q5_K"}

each_format = pytest.mark.parametrize("name", FORMATS)
each_isa = pytest.mark.parametrize("isa", _native.instruction_sets())


def random_blocks(name, rng):
    """Any codes, with scales that are finite. The first rows repeat one byte."""
    format = FORMATS[name]
    if name in FLOAT_TYPES:
        return torch.from_numpy(rng.standard_normal((ROWS, COLUMNS))).to(FLOAT_TYPES[name]).view(torch.uint8).numpy()
    blocks = rng.integers(0, 256, (ROWS, COLUMNS // format.block_size, format.block_bytes), np.uint8)
    blocks[: len(EXTREME_BYTES)] = np.array(EXTREME_BYTES)[:, None, None]
    signed = rng.uniform(-1, 1, (*blocks.shape[:2], 2))
    if name.startswith("F8"):
        blocks[blocks & 0x7F == 0x7F] -= 1  # NaN
        if format.block_size > 1:
            blocks[..., :4] = signed[..., :1].astype(np.float32).view(np.uint8)
    elif name.startswith("MXFP4"):
        blocks[..., 0] = 120 + blocks[..., 0] % 12
    elif name.startswith("NVFP4"):
        blocks[..., : format.block_size // 16] %= 0x7F
    else:
        signed[-1] *= 1e-5  # subnormal
        for index, at in enumerate(HALVES.get(name, [0])):
            blocks[..., at : at + 2] = signed[..., index, None].astype(np.float16).view(np.uint8)
        if name == "IQ1_M":  # its F16 is the top nibbles of the last four words
            nibbles = signed[..., :1].astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        if name.startswith("INT4"):
            blocks[..., 2] = rng.integers(0, 16, blocks.shape[:2])
    return blocks.reshape(ROWS, -1)


def their_decoding(name, data):
    if name in ("Q1_0", "Q2_0", "PQ2_0"):  # the gguf package has no decoder for these
        scales, codes = np.split(data.reshape(len(data), -1, FORMATS[name].block_bytes), [2], axis=-1)
        bits = np.unpackbits(codes, axis=-1, bitorder="little").astype(np.float32)
        values = 2 * bits - 1 if name == "Q1_0" else bits[..., ::2] + 2 * bits[..., 1::2] - 1
        return (scales.copy().view(np.float16) * values).reshape(len(data), -1)
    if (stored := FORMATS[name].name) in GGUF_FORMATS:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[stored])
    blocks = torch.from_numpy(data).reshape(len(data), -1, FORMATS[name].block_bytes)

    def field(start, stop, dtype=torch.uint8):
        return blocks[..., start:stop].contiguous().flatten(1).view(dtype)

    match name:
        case "F8_E4M3":
            return field(0, 1, F8).float().numpy()
        case "F8_E4M3_B128":
            return decode_fp8(field(4, None, F8), field(0, 4, torch.float32)).numpy()
        case "MXFP4_PAIRS":
            return decode_mxfp4_stack(blocks[None, ..., 1:], blocks[None, ..., 0])[0].numpy()
        case "NVFP4_PAIRS":
            return decode_fp4(field(2, None), field(0, 2, F8)).numpy()
    tensors = {"weight_packed": field(3, None, torch.int32), "weight_shape": torch.tensor([ROWS, COLUMNS])}
    codes = decode_packed_int4(tensors | {"weight_scale": torch.ones(ROWS, 1)}, COLUMNS)
    return decode_groups(codes, field(0, 2, torch.float16), field(2, 3, torch.int8) - 8).numpy()


def weight_of(name, data, row_scales=None):
    shape = len(data), data.shape[1] // FORMATS[name].block_bytes * FORMATS[name].block_size
    return Weight(name, FORMATS[name], shape, lambda start, stop: data[start:stop], row_scales)


@functools.cache
def sample(name):
    data = random_blocks(name, np.random.default_rng(list(name.encode())))
    return data, their_decoding(name, data)


@functools.cache
def activations():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((TOKENS, COLUMNS)) * rng.lognormal(0, 1, COLUMNS)).astype(np.float32)
    x[1], x[2], x[3], x[4] = 1, -1, 0, np.resize([3, 3, -3, -3], COLUMNS)  # the largest integer sums
    return x


def rounded_to_int8(x):
    strips = x.reshape(len(x), -1, 32)
    largest = np.abs(strips).max(-1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 0)
    return (np.rint(strips.astype(np.float64) * inverse) * (largest / np.float32(127))).reshape(x.shape)


@pytest.fixture(scope="module")
def pool():
    return _native.ThreadPool(2)


def plan_for(pool, isa, projection):
    plan, packer = _native.Plan(pool, isa), Packer()
    weights = plan.weights(*packer.place(projection))
    packer.fill(1)
    return plan, weights


def run(plan, tokens):
    count, none = len(tokens), np.empty((0, 2), np.int32)
    chunks = np.array([[0, count, 0, -1, -1, 1]], np.int32)
    plan.run(np.array(tokens, np.int32), chunks, np.empty(0, np.int32), np.empty((0, 1, 0), np.int32), none, None)


def multiply(pool, isa, projection, x):
    plan, weights = plan_for(pool, isa, projection)
    out = np.full((len(x), ROWS), np.nan, np.float32)
    plan.linear(plan.buffer(x.copy(), False), [weights], [plan.buffer(out, False)])
    run(plan, [0] * len(x))
    return out


def test_python_lists_the_formats_that_the_kernels_read():
    table = (ROOT / "native/weights/matrix.cpp").read_text().partition("kFormats[] = {")[2].partition("};")[0]
    assert set(re.findall(r'"(\w+)"', table)) == FORMATS.keys()


@each_format
def test_packing_takes_little_more_memory_than_the_file(name):
    rows, columns = 512, 2048  # a small expert
    packed = _native.Matrix(name, rows, columns, False, False).nbytes
    assert packed <= 1.2 * rows * FORMATS[name].row_bytes(columns)


@each_format
@each_isa
def test_decoding(pool, isa, name):
    data, expected = sample(name)
    plan, table = plan_for(pool, isa, Projection(name, weight_of(name, data)))
    embedded = np.empty((ROWS, COLUMNS), np.float32)
    plan.embed(table, 1.0, plan.buffer(embedded, False))
    run(plan, range(ROWS))
    np.testing.assert_array_equal(embedded, weight_of(name, data).floats())
    allowed = 2**-22 * np.abs(expected).max() if name in ROUNDED else 0
    np.testing.assert_allclose(embedded, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("name", "scales"),
    [("MXFP4", range(1, 253)), ("MXFP4_PAIRS", range(1, 253)), ("NVFP4", range(0x7F)), ("NVFP4_PAIRS", range(0x7F))],
)
def test_every_fp4_scale(name, scales):
    data = np.random.default_rng(0).integers(0, 256, (len(scales), FORMATS[name].block_bytes), np.uint8)
    data[:, : -FORMATS[name].block_size // 2] = np.array(scales)[:, None]
    np.testing.assert_array_equal(weight_of(name, data).floats(), their_decoding(name, data))


@each_format
@each_isa
def test_the_product(pool, isa, name):
    (data, values), x = sample(name), activations()
    scales, bias = np.random.default_rng(1).uniform(0.5, 2, (2, ROWS)).astype(np.float32)
    ours = multiply(pool, isa, Projection(name, weight_of(name, data, scales), bias), x)
    seen = x.astype(np.float64) if name in FLOAT_TYPES or name.startswith("F8") else rounded_to_int8(x)
    values = values.astype(np.float64) * scales[:, None]
    # Rounding in F32 grows with the size of the terms, which may cancel, as a code does with its zero point.
    terms = np.abs(seen) @ np.maximum(np.abs(values), np.abs(values).mean()).T + bias
    assert (np.abs(ours - (seen @ values.T + bias)) / terms).max() < 4e-6


@each_format
@each_isa
def test_the_bits_depend_on_neither_instruction_set_nor_company(pool, isa, name):
    projection, x = Projection(name, weight_of(name, sample(name)[0])), activations()
    reference = multiply(pool, "portable", projection, x).view(np.uint32)
    for count in (1, 2, 3, 4, 5, 16, 17, 40, TOKENS):
        for tokens in (slice(count), slice(-count, None)):
            np.testing.assert_array_equal(multiply(pool, isa, projection, x[tokens]).view(np.uint32), reference[tokens])
