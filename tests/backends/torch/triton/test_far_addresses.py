"""Pools outgrow 32-bit offsets. These put small ones at the far end of memory that is never touched."""

from dataclasses import replace

import pytest
import torch

from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import Pages, Run
from stoker.backends.torch.triton.kernels import TritonKernels
from stoker.backends.torch.triton.samples import Samples
from stoker.graph.program import Gating, Reach
from stoker.graph.tiles import Card

CPU = torch.device("cpu")


def spread(pool):
    """The same entries, with the last more than 2^31 elements from the first, on a stride that fits 32 bits."""
    stride = (2**31 // (len(pool) - 1) // 256 + 1) * 256
    memory = Device("cpu").reserve([((len(pool) - 1) * stride + pool[0].numel()) * pool.element_size()])
    return memory.view(pool.dtype).as_strided(pool.shape, (stride, *pool.stride()[1:])).copy_(pool)


def experts(draw, place):
    weights = draw.experts(["Q4_0"] * 3, 3, 32, 32, biased=True)
    weights = weights._replace(blobs=place(weights.blobs))
    for rows, tensor_cores in (1, True), (9, True), (65, False):
        inputs = draw.activations(rows, 32), draw.integers(2, 3, rows, 1), draw.floats(rows, 1)
        yield TritonKernels(draw.dtype, Card(tensor_cores)).experts(*inputs, weights, Gating(), False)


def attention(draw, place):
    pool = place(draw.activations(3, 2, 1, 32, 16))
    inputs = [draw.activations(40, 16) for _ in range(3)]
    batch = replace(draw.batch([(50, 40)]), tables=torch.tensor([[[0, 2, 1]]], dtype=torch.int32))
    yield TritonKernels(draw.dtype, Card(True)).attention(batch, *inputs, Pages(*pool.unbind(1), 0), 0.2, Reach(), None)
    yield pool.contiguous()


def recurrent(draw, place):
    kernels, states = TritonKernels(draw.dtype, Card(True)), place(draw.floats(3, 48 + 256))
    for own, snapshot in (2, 0), (0, 2):
        runs = torch.tensor([Run(0, 2, 5, own, -1, True)], dtype=torch.int32)
        batch = replace(draw.batch([(5, 2)], snapshots=[(0, snapshot)]), runs=runs)
        yield kernels.causal_conv(batch, draw.activations(2, 16), draw.floats(4, 16), states[:, :48])
        inputs = [draw.activations(2, width) / 4 for width in (16, 16, 16, 1, 1)]
        yield kernels.delta_rule(batch, inputs, 16, -torch.ones(1), draw.floats(1), states[:, 48:])
        yield states.clone(memory_format=torch.contiguous_format)


def compare(case):
    near, far = (list(case(Samples(CPU, torch.float16), place)) for place in (torch.clone, spread))
    torch.testing.assert_close(far, near, rtol=0, atol=0)


@pytest.mark.parametrize("case", [experts, attention, recurrent])
def test_results_do_not_depend_on_how_far_a_slot_lies(interpreted, case):
    interpreted(compare, case)


def last_row_of_a_large_table():
    draw, kernels = Samples(CPU, torch.float32), TritonKernels(torch.float32, Card(False))
    small = draw.weights("F8_E4M3", 16, 8192, scaled=False)
    skipped = 1 << 18
    memory = Device("cpu").reserve([(skipped + 16) * 8192])
    memory[skipped * 8192 :] = small.memory
    large = small._replace(packed=replace(small.packed, rows=skipped + 16), memory=memory)
    outs = torch.zeros(2, 1, 8192)
    for table, token, out in zip((small, large), (15, skipped + 15), outs, strict=True):
        kernels.embed(replace(draw.batch([(0, 1)]), tokens=torch.tensor([token], dtype=torch.int32)), table, 1, out)
    return bool(outs.any()) and torch.equal(*outs)


def test_a_matrix_may_be_larger_than_2_gib(interpreted):
    assert interpreted(last_row_of_a_large_table)
