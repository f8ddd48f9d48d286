import numpy as np
import pytest

from stoker import _native


def test_the_limits_can_be_measured():
    pool, isa = _native.ThreadPool(2), _native.instruction_sets()[0]
    rates = _native.read_bandwidth(pool, isa, np.ones(1 << 20, np.uint8)), *_native.multiply_add_rates(pool, isa)
    assert all(0 < rate < 1e15 for rate in rates)


@pytest.mark.parametrize("size", [1, 32, 70, 200])
def test_a_mask_rules_out_clear_bits_and_what_lies_past_it(size):
    allowed = np.random.default_rng(size).random(128) < 0.5
    allowed[32:64] = False
    logits = np.zeros(size, np.float32)
    _native.apply_mask(logits, np.packbits(allowed, bitorder="little").view(np.int32))
    np.testing.assert_array_equal(logits, np.where(np.pad(allowed, (0, 100))[:size], 0, -np.inf))
