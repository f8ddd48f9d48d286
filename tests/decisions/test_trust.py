import numpy as np
import pytest
from scipy.stats import binom

from stoker.decisions.trust import CERTAINTY, _at_most, fewest_answers, fit_trust


def population(noise, decimals, size=20_000):
    """Overconfident, with some wrong labels at any confidence."""
    random = np.random.default_rng(0)
    confidence = random.beta(5, 0.5, size).round(decimals)
    return confidence, random.random(size) < confidence**1.5 * (1 - noise)


@pytest.mark.parametrize(
    ("noise", "decimals", "accuracy", "least_covered"),
    [(0.003, 9, 0.98, 0.03), (0.01, 2, 0.95, 0.3), (0.022, 9, 0.98, 0)],
)
def test_the_target_is_met_as_often_as_stated_over_200_splits(noise, decimals, accuracy, least_covered):
    confidence, correct = population(noise, decimals)
    met, covered = [], []
    for seed in range(200):
        fitted, rest = np.split(np.random.default_rng(seed).permutation(len(correct)), [1000])
        threshold = fit_trust(confidence[fitted], correct[fitted], accuracy)
        trusted = confidence[rest] > (1 if threshold is None else threshold)
        met.append(not trusted.any() or correct[rest][trusted].mean() >= accuracy)
        covered.append(trusted.mean())
    assert np.mean(met) >= CERTAINTY
    assert np.mean(covered) >= least_covered


def test_a_few_faultless_answers_show_nothing():
    assert fewest_answers(0.98) == 149
    assert fit_trust(np.linspace(0.5, 1, 148), [True] * 148, 0.98) is None
    assert fit_trust(np.linspace(0.5, 1, 149), [True] * 149, 0.98) == 0


@pytest.mark.parametrize(("wrong", "count"), [(0, 0), (0, 150), (7, 900), (30, 30), (1900, 100_000)])
def test_the_binomial_tail(wrong, count):
    assert _at_most(wrong, count, 0.02) == pytest.approx(binom.cdf(wrong, count, 0.02))
