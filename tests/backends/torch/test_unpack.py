"""The references' products, for every format, against the native decoder."""

from types import SimpleNamespace

import numpy as np
import torch

from stoker.backends.matrix import Packed
from stoker.backends.torch.kernels import Weights
from stoker.backends.torch.reference import ReferenceKernels, products
from stoker.graph.packing import Packer
from stoker.graph.program import Gating, Projection
from tests.backends.test_formats import COLUMNS, ROUNDED, ROWS, each_format, sample, weight_of

SCALES, BIAS = np.random.default_rng(1).uniform(0.5, 2, (2, ROWS)).astype(np.float32)


def packed(projection):
    packer = Packer()
    matrix, memory = packer.place(projection)
    packer.fill(1)
    return Weights(Packed.of(matrix, ROWS, COLUMNS), torch.from_numpy(memory))


@each_format
def test_unpacking_and_embedding(name):
    weight = weight_of(name, sample(name)[0], SCALES)
    weights, expected = packed(Projection(name, weight)), weight.floats()
    allowed = 2**-21 * np.abs(expected).max() if name in ROUNDED else 0
    for first, last in ((0, 3), (1, 2), (2, 3)):
        rows = products.unpack(weights, first, last, torch.float32)
        np.testing.assert_allclose(rows, expected[16 * first : 16 * last], rtol=0, atol=allowed)

    tokens, out = torch.tensor([36, -1, 0, 17], dtype=torch.int32), torch.full((4, COLUMNS), 7.0)
    ReferenceKernels().embed(SimpleNamespace(tokens=tokens), weights, 2.0, out)
    np.testing.assert_allclose(out[[0, 2, 3]] / 2, expected[[36, 0, 17]], rtol=0, atol=allowed)
    assert (out[1] == 7).all()


@each_format
def test_the_product_in_runs_of_panels(name, monkeypatch):
    monkeypatch.setattr(products, "UNPACKED_WEIGHTS", 32 * COLUMNS)
    weight, x = weight_of(name, sample(name)[0], SCALES), torch.randn(5, COLUMNS)
    values, seen = weight.floats().astype(np.float64), x.double().numpy()
    ours = ReferenceKernels().linear(x, packed(Projection(name, weight, BIAS))).numpy()
    assert (np.abs(ours - (seen @ values.T + BIAS)) / (np.abs(seen) @ np.abs(values).T + BIAS)).max() < 4e-6


def test_the_gated_product_in_runs_of_panels(monkeypatch):
    monkeypatch.setattr(products, "UNPACKED_WEIGHTS", 16 * COLUMNS)
    pair = [packed(Projection(name, weight_of(name, sample(name)[0], SCALES), BIAS)) for name in ("Q4_K", "BF16")]
    references, x = ReferenceKernels(), torch.randn(5, COLUMNS)
    expected = torch.nn.functional.silu(references.linear(x, pair[0])) * references.linear(x, pair[1])
    torch.testing.assert_close(references.gated_linear(x, *pair, Gating()), expected)
