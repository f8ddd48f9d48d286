"""The operations of encoders, on every instruction set and on the torch back end, against PyTorch in fp64."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from stoker import _native
from stoker.backends.cpu.lowering import Resources, Segment
from stoker.backends.runner import Chunk
from stoker.backends.torch.batches import Bounds, Description
from stoker.backends.torch.device import Device
from stoker.backends.torch.lowering import DeviceResources, Lowering, execute
from stoker.graph.cache import CacheLayout
from stoker.graph.ops import Ops

LENGTHS = [1, 33, 600, 7, 40, 64, 1]
ROWS = sum(LENGTHS)
ISAS = _native.instruction_sets()

each_back_end = pytest.mark.parametrize("back_end", [*ISAS, "torch"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute(back_end, build, *arrays, lengths=LENGTHS, positions=None, threads=2):
    ops = Ops()
    inputs = [ops.input(array.shape[1]) for array in arrays]
    program = ops.finish_encoder(build(ops, *inputs), 1024)
    starts, rows = [0, *accumulate(lengths)], sum(lengths)
    if back_end == "torch":
        device = Device("cpu")
        chunks = [
            Chunk([0] * count, 0, [], rope_positions=None if positions is None else positions[:, row : row + count])
            for row, count in zip(starts, lengths, strict=False)
        ]
        step = Description(chunks, [], Bounds(CacheLayout(32, (), ()), (), 1, 1, rows, 8, 1024)).send(device)
        resources = DeviceResources(device, None, torch.float32, None, None, [])
        values = dict(zip(inputs, map(torch.from_numpy, arrays), strict=True))
        execute(Lowering(resources, set()).lower(program.body, program.hidden), step, values)
        return values[program.hidden].numpy()
    resources = Resources(_native.ThreadPool(threads), back_end, None, SimpleNamespace(), [], None)
    segment = Segment(program.body, [*inputs, program.hidden], rows, resources)
    for value, array in zip(inputs, arrays, strict=True):
        segment.arrays[value][:] = array
    chunks = np.array([(row, count, 0, -1, -1, 0) for row, count in zip(starts, lengths, strict=False)], np.int32)
    tokens, tables = np.zeros(rows, np.int32), np.empty((0, len(lengths), 0), np.int32)
    segment.run(tokens, chunks, tokens[:0], tables, np.empty((0, 2), np.int32), positions)
    return segment.arrays[program.hidden].copy()


def exact(*arrays):
    return [torch.from_numpy(array).double() for array in arrays]


def check(back_end, build, arrays, expected, tolerance, **options):
    found = compute(back_end, build, *arrays, **options)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=1e-6)
    if back_end not in ("torch", "portable"):
        assert np.array_equal(found, compute("portable", build, *arrays, **options, threads=1))


@each_back_end
@pytest.mark.parametrize("width", [5, 64, 203])
def test_layer_norm_keeps_its_precision_beside_a_large_mean(back_end, width):
    x, (weight, bias) = noise(ROWS, width) + 100, noise(2, width, seed=1)
    expected = functional.layer_norm(*exact(x), [width], *exact(weight, bias), 1e-5)
    check(back_end, lambda ops, x: ops.layer_norm(x, weight, bias, 1e-5), [x], expected, 2e-4)


@each_back_end
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "silu"])
def test_activations(back_end, name):
    x = np.linspace(-12, 12, ROWS * 37, dtype=np.float32).reshape(ROWS, -1)
    x[0, :5] = 0, 1e4, -1e4, 1e-20, np.nan
    (wide,) = exact(x)
    expected = functional.gelu(wide, approximate="tanh") if name == "gelu_tanh" else getattr(functional, name)(wide)
    found = compute(back_end, lambda ops, x: ops.activate(x, name), x)
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=1e-6)
    if back_end != "torch":
        assert np.array_equal(found, compute("portable", lambda ops, x: ops.activate(x, name), x), equal_nan=True)


@each_back_end
def test_learnt_positions_follow_their_axis_and_stay_in_their_table(back_end):
    x, table = noise(ROWS, 20), noise(50, 20, seed=1)
    places = np.concatenate([np.arange(count) for count in LENGTHS])
    check(back_end, lambda ops, x: ops.add_positions(x, table), [x], x + table[places.clip(max=49)], 0)
    given = np.random.default_rng(0).integers(-3, 60, (3, ROWS), np.int32)
    expected = x + table[given[1].clip(0, 49)]
    check(back_end, lambda ops, x: ops.add_positions(x, table, 1), [x], expected, 0, positions=given)


@each_back_end
@pytest.mark.parametrize("head_size", [16, 72])
def test_a_sequence_sees_all_of_itself_and_nothing_else(back_end, head_size):
    qkv = list(noise(3, ROWS, 2 * head_size))
    each = zip(*(x.view(ROWS, 2, -1).transpose(0, 1).split(LENGTHS, 1) for x in exact(*qkv)), strict=True)
    expected = torch.cat([(q @ k.mT * 0.3).softmax(-1) @ v for q, k, v in each], 1).transpose(0, 1).flatten(1)
    check(back_end, lambda ops, *qkv: ops.encoder_attention(*qkv, head_size, 0.3), qkv, expected, 2e-5)


@each_back_end
@pytest.mark.parametrize("radius", [1, 35, 300])
def test_a_token_sees_as_far_as_the_radius_on_both_sides(back_end, radius):
    def attend(q, k, v):
        places = torch.arange(q.shape[1])
        return (q @ k.mT * 0.3).masked_fill((places[:, None] - places).abs() > radius, -torch.inf).softmax(-1) @ v

    qkv = list(noise(3, ROWS, 32))
    each = zip(*(x.view(ROWS, 2, -1).transpose(0, 1).split(LENGTHS, 1) for x in exact(*qkv)), strict=True)
    expected = torch.cat([attend(*sequence) for sequence in each], 1).transpose(0, 1).flatten(1)
    check(back_end, lambda ops, *qkv: ops.encoder_attention(*qkv, 16, 0.3, radius), qkv, expected, 2e-5)


def test_attention_does_not_depend_on_company():
    qkv = noise(3, ROWS, 96)
    qkv[:, :34] = np.nan

    def attend(ops, *qkv):
        return ops.encoder_attention(*qkv, 32, 0.2)

    together = compute(ISAS[0], attend, *qkv)
    for first, count in ((34, 600), (634, 7)):
        alone = compute(ISAS[0], attend, *qkv[:, first : first + count], lengths=[count], threads=1)
        assert np.array_equal(alone, together[first : first + count])
