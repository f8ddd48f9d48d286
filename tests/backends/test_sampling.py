import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from stoker import _native
from stoker.backends.cpu.runner import Sampler
from stoker.backends.runner import History, Penalties, Readout, Sampling

VOCAB = 3001
FILTERS = [(1, 0, 1, 0), (0.3, 0, 1, 0), (0.7, 5, 1, 0), (1, 400, 1, 0), (1, 0, 0.9, 0), (3, 0, 0.5, 0)]
FILTERS += [(1, 0, 1, 0.05), (1.5, 60, 0.95, 0.05), (1, 0, 0.8, 0.2), (1, 0, 0, 0), (1, 0, 1, 1), (2, 10**6, 1, 0)]


def penalties(presence, frequency, repetition, prompt, reply, guesses=(), window=0):
    return Penalties(presence, frequency, repetition, History(np.array(prompt, np.int32), list(reply), window), guesses)


def sampler(processed=False):
    return Sampler(_native.ThreadPool(2), _native.instruction_sets()[0], processed)


def random_logits(seed=0):
    return np.random.default_rng(seed).normal(0, 3, (1, VOCAB)).astype(np.float32)


def warped(logits, temperature, top_k, top_p, min_p):
    scores = hf.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits))
    for warper in (hf.TopKLogitsWarper(top_k or VOCAB), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores.log_softmax(-1)[0].numpy()


def dense(reading):
    logprobs = np.full(VOCAB, -np.inf)
    for token, logprob in reading.top:
        logprobs[token] = logprob
    return logprobs


@pytest.mark.parametrize("filters", FILTERS)
def test_processed_logprobs_match_transformers(filters):
    for seed in range(5):
        (reading,) = sampler(processed=True).read(random_logits(seed), [Readout(0, Sampling(*filters, 0.5), VOCAB)])
        np.testing.assert_allclose(dense(reading), warped(random_logits(seed), *filters), atol=2e-5)


@pytest.mark.parametrize("filters", FILTERS)
def test_evenly_spaced_draws_give_the_distribution(filters):
    draws = 2000
    readouts = [Readout(0, Sampling(*filters, (i + 0.5) / draws)) for i in range(draws)]
    tokens = [reading.token for reading in sampler().read(random_logits().repeat(draws, 0), readouts)]
    expected, counts = np.exp(warped(random_logits(), *filters)), np.bincount(tokens, minlength=VOCAB)
    assert np.abs(counts - expected * draws).max() < 1.01
    assert not counts[expected == 0].any()


def test_raw_logprobs_ignore_every_setting():
    changes = {7: 100.0}, penalties(1.0, 0, 2.0, [1, 2], [3])
    (reading,) = sampler().read(random_logits(), [Readout(0, Sampling(0.1, 2, 0.5, 0, 0.5), 32, *changes)])
    expected = torch.tensor(random_logits()[0]).log_softmax(-1)
    assert reading.token == 7
    assert reading.logprob == pytest.approx(expected[7].item(), abs=1e-5)
    assert [token for token, _ in reading.top] == expected.topk(32).indices.tolist()


def test_presence_and_frequency_count_the_reply_and_its_guesses_but_not_the_prompt():
    readout = Readout(0, Sampling(1, 0, 1, 0, 0.5), VOCAB, None, penalties(0.5, 0.25, 1, [9], [4, 4, VOCAB], [4, 6]))
    expected = random_logits()
    expected[0, [4, 6]] -= [1.25, 0.75]
    (reading,) = sampler(processed=True).read(random_logits(), [readout])
    np.testing.assert_allclose(dense(reading), torch.tensor(expected).log_softmax(-1)[0], atol=1e-5)


def test_only_a_windows_tokens_are_counted():
    def logprobs(counted):
        readout = Readout(0, Sampling(1, 0, 1, 0, 0.5), VOCAB, None, counted)
        return dense(sampler(processed=True).read(random_logits(), [readout])[0])

    windowed = penalties(0.5, 0.25, 1.3, [], [1, 2, 3, 4, 3], [5], window=4)
    np.testing.assert_array_equal(logprobs(windowed), logprobs(penalties(0.5, 0.25, 1.3, [], [3, 4, 3, 5])))


def test_repetition_penalty_matches_transformers():
    seen = list(range(0, VOCAB, 3))
    readout = Readout(0, Sampling(1, 0, 1, 0, 0.5), VOCAB, penalties=penalties(0, 0, 1.7, seen[:600], seen[500:] * 2))
    expected = hf.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([seen]), torch.tensor(random_logits()))
    (reading,) = sampler(processed=True).read(random_logits(), [readout])
    np.testing.assert_allclose(dense(reading), expected.log_softmax(-1)[0], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-9])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_a_vanishing_temperature_is_greedy(temperature, uniform):
    readouts = [Readout(0, Sampling(temperature, 0, top_p, 0, uniform)) for top_p in (1, 0.5)]
    assert {reading.token for reading in sampler().read(random_logits().repeat(2, 0), readouts)} == {
        random_logits().argmax()
    }


def test_a_broken_row_spoils_no_other():
    logits = random_logits().repeat(4, 0)
    logits[0, 2000], logits[1], logits[2, 5] = np.nan, -np.inf, np.inf
    readings = sampler().read(logits, [Readout(0, Sampling(1, 1, 1, 0, 0.5), 2)] * 4)
    assert [reading.token for reading in readings] == [-1, -1, -1, random_logits().argmax()]
