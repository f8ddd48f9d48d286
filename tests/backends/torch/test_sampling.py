"""The device's sampler, against the native one."""

import numpy as np
import pytest
import torch

from stoker.backends.runner import Readout, Sampling
from stoker.backends.staged import kernels_for
from stoker.backends.torch.device import Device
from stoker.backends.torch.reference import sampling
from stoker.backends.torch.sampling import DeviceSampler
from tests.backends.test_sampling import FILTERS, VOCAB, penalties, random_logits, sampler, warped


def reader(device, replies=500, processed=False):
    place = Device(device)
    own = DeviceSampler(place, kernels_for(place, torch.float32), VOCAB, replies, processed)

    def read(logits, readouts):
        top = max((each.top for each in readouts if each.top is not None), default=None)
        return own.collect(own.launch(place.constant(logits), readouts, top), readouts)()

    return read


@pytest.fixture
def read(device):
    return lambda logits, readouts, processed=False: reader(device, processed=processed)(logits, readouts)


def random_readout(rng, filters):
    def tokens(count):
        return rng.choice(VOCAB, count, replace=False).tolist()

    top = [None, 0, 7][rng.integers(3)]
    if rng.random() < 0.15:
        return Readout(0, tokens(1)[0], top)
    bias = dict(zip(tokens(300), rng.normal(0, 3, 300).tolist(), strict=True)) | {tokens(1)[0]: -np.inf}
    reply = rng.integers(VOCAB + 9, size=900).tolist()
    counted = penalties(
        *rng.normal(0, 1, 2), 1.3, tokens(900), reply, reply[: rng.integers(3)], rng.choice([0, 1, 600])
    )
    allowed = rng.integers(-(2**31), 2**31, rng.choice([60, 94]), np.int32)  # a mask may end before the vocabulary
    choice = Sampling(*filters[rng.integers(len(filters))], rng.random())
    return Readout(0, choice, top, *(each if rng.random() < 0.5 else None for each in (bias, counted, allowed)))


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("filters", [[*FILTERS, (0, 3, 0.5, 0)], [(0.7, 5, 1, 0), (1.5, 60, 0.9, 0), (1, 0, 1, 0)]])
def test_readings_match(read, monkeypatch, processed, filters):
    monkeypatch.setattr(sampling, "SORTED_LOGITS", 10 * VOCAB)
    rng = np.random.default_rng(0)
    logits, readouts = (
        rng.normal(0, 3, (200, VOCAB)).astype(np.float32),
        [random_readout(rng, filters) for _ in range(200)],
    )
    expected = sampler(processed).read(logits.copy(), readouts)
    for ours, theirs, readout in zip(read(logits, readouts, processed), expected, readouts, strict=True):
        assert ours.token == theirs.token
        if readout.top is not None:
            assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-5)
            np.testing.assert_allclose(ours.top, theirs.top, atol=2e-5)


@pytest.mark.parametrize("filters", [(1, 4, 1, 0), (1, 4, 0.9, 0), (1, 0, 0.3, 0), (0, 0, 1, 0), (1e9, 30, 1, 0)])
def test_ties_stand_or_fall_together(read, filters):
    logits = (random_logits() / 4).round().repeat(20, 0)
    readouts = [Readout(0, Sampling(*filters, (i + 0.37) / 20), 0) for i in range(20)]
    ours, theirs = read(logits, readouts, True), sampler(True).read(logits.copy(), readouts)
    np.testing.assert_allclose([each[:2] for each in ours], [each[:2] for each in theirs], atol=2e-5)


@pytest.mark.parametrize("filters", [FILTERS[0], FILTERS[7]])
def test_evenly_spaced_draws_give_the_distribution(read, filters):
    readouts = [Readout(0, Sampling(*filters, (i + 0.5) / 500)) for i in range(500)]
    counts = np.bincount([each.token for each in read(random_logits().repeat(500, 0), readouts)], minlength=VOCAB)
    assert np.abs(counts - np.exp(warped(random_logits(), *filters)) * 500).max() < 1.01


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_extreme_draws_and_temperatures(read, uniform):
    readouts = [Readout(0, Sampling(heat, 0, top_p, 0, uniform)) for heat in (0, 1e-300, 1e-9) for top_p in (1, 0.5)]
    assert {each.token for each in read(random_logits().repeat(6, 0), readouts)} == {random_logits().argmax()}


@pytest.mark.parametrize("choice", [Sampling(0, 0, 1, 0, 0), Sampling(1, 1, 1, 0, 0.5), Sampling(1, 0, 0, 0, 0.5)])
def test_a_broken_row_spoils_no_other(read, choice):
    logits = random_logits().repeat(6, 0)
    logits[0, 2000], logits[1], logits[2, 5], logits[3, 0] = np.nan, -np.inf, np.inf, np.nan
    nothing = Readout(0, choice, allowed=np.zeros(94, np.int32))
    readouts = [Readout(0, choice, 2)] * 3 + [Readout(0, 9, 0), nothing, Readout(0, choice)]
    assert [each.token for each in read(logits, readouts)] == [-1] * 5 + [random_logits().argmax()]


def test_counts_follow_replies_that_grow_leave_and_come_back(device):
    """There are more replies than the device keeps counts for."""
    rng, read = np.random.default_rng(0), reader(device, replies=4)
    replies = [penalties(2, 1, 1.5, rng.choice(VOCAB, 500, replace=False), [], window=n % 2 * 5) for n in range(6)]
    for step in range(40):
        running = [replies[index] for index in rng.permutation(4 if step % 10 < 7 else 6)[:4]]
        readouts = [Readout(0, Sampling(0, 0, 1, 0, 0), None, None, each) for each in running]
        logits = random_logits().repeat(4, 0)
        readings = read(logits, readouts)
        assert readings == sampler().read(logits, readouts)
        for each, reading in zip(running, readings, strict=True):
            each.history.reply.append(reading.token)
