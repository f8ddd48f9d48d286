from collections import Counter

import numpy as np
import pytest

from stoker.fleet.arena.arena import choose_pair
from stoker.fleet.arena.ratings import POINTS, Outcomes, rate, win_chance


def simulate(random, strengths, count, *, wordiness=None, length_weight=0.0):
    size = len(strengths)
    a = random.integers(size, size=count)
    b = (a + random.integers(1, size, size=count)) % size
    means = np.full(size, 100) if wordiness is None else np.array(wordiness)
    length_a, length_b = (random.gamma(4, means[side] / 4) for side in (a, b))
    gap = (length_a - length_b) / (length_a + length_b)
    score = random.random(count) < win_chance(strengths[a] - strengths[b] + length_weight * gap)
    return Outcomes([f"m{each:03}" for each in range(size)], a, b, score.astype(float), gap)


def played(*results):
    """Each is two names, the first's score, and how often."""
    return Outcomes.of([(a, b, score, 1, 1) for a, b, score, times in results for _ in range(times)])


def test_ratings_agree_with_choix():
    import choix

    random = np.random.default_rng(0)
    battles = simulate(random, random.normal(0, 0.6, 8), 4000)
    pairs = [(a, b) if won else (b, a) for a, b, won in zip(battles.a, battles.b, battles.score, strict=True)]
    theirs = choix.ilsr_pairwise(8, pairs, tol=1e-12)
    assert rate(battles, prior_deviation=1e3).strengths == pytest.approx(theirs, abs=1e-6)
    assert rate(battles).on_scale("m000", 0)[0] == pytest.approx(
        POINTS * (theirs - theirs[0]), abs=0.2
    )  # all that the prior moves


@pytest.mark.slow
@pytest.mark.parametrize("control", [False, True])
def test_ratings_with_ties_and_their_intervals_agree_with_statsmodels(control):
    api = pytest.importorskip("statsmodels.api")
    random = np.random.default_rng(1)
    battles = simulate(random, random.normal(0, 0.5, 6), 5000, wordiness=range(50, 350, 50), length_weight=1)
    battles.score[:300] = 0.5
    design = (np.eye(6)[battles.a] - np.eye(6)[battles.b])[:, 1:]
    design = np.column_stack([design, battles.length_gap]) if control else design
    theirs = api.GLM(battles.score, design, family=api.families.Binomial()).fit()
    points, width = rate(battles, control_length=control, prior_deviation=1e3).on_scale("m000", 0)
    ours = np.column_stack([points - width, points + width])
    assert ours[0].tolist() == [0, 0]
    assert ours[1:] == pytest.approx(POINTS * theirs.conf_int()[:5], abs=1e-3)


@pytest.mark.parametrize(("count", "length_weight"), [(150, 0), (2000, 0), (2000, 1.5)])
def test_intervals_cover_known_strengths(count, length_weight):
    random, covered = np.random.default_rng(2), []
    for _ in range(200):
        truth = random.normal(0, 0.5, 6)
        battles = simulate(random, truth, count, wordiness=range(50, 350, 50), length_weight=length_weight)
        ratings = rate(battles, control_length=bool(length_weight))
        points, width = ratings.on_scale(None, 0)
        covered.append(np.abs(points - POINTS * (truth - np.average(truth, weights=ratings.battles))) <= width)
    print(f"coverage: {np.mean(covered):.3f}")
    assert 0.93 <= np.mean(covered) <= 0.97


def test_the_control_takes_away_a_lead_that_is_only_length():
    battles = simulate(np.random.default_rng(3), np.zeros(2), 5000, wordiness=(200, 100), length_weight=2)
    assert rate(battles).behind(3).tolist() == [[False, False], [True, False]]
    assert not rate(battles, control_length=True).behind(1.96).any()


def test_two_models_differ_by_the_log_odds_of_their_win_ratio():
    points, width = rate(played(("a", "b", 1, 5817), ("b", "a", 1, 11041 - 5817))).on_scale("b", 1114)
    assert points.round(1).tolist() == [1114 + 18.7, 1114]
    assert width.round(1).tolist() == [6.5, 0]


@pytest.mark.parametrize("score", [1, 0.5])
def test_a_few_wins_or_ties_prove_nothing(score):
    ratings = rate(played(("a", "b", score, 3)))
    assert not ratings.behind(1.96).any()
    assert all(100 < each < 500 for each in ratings.on_scale(None, 1000)[1])


def test_a_newcomer_barely_moves_the_others():
    veterans = [("a", "b", 1, 600), ("a", "b", 0, 400)]
    before, after = (np.array(rate(played(*veterans, *new)).on_scale(None, 1000)) for new in ([], [("c", "a", 1, 1)]))
    assert after[:, :2] == pytest.approx(before, abs=0.5)


def test_a_long_chain_of_unbeaten_models_converges():
    ratings = rate(played(*((f"m{each:02}", f"m{each + 1:02}", 1, 2000) for each in range(12))))
    assert (np.diff(ratings.strengths) < -3).all()


def test_models_that_never_met_are_rated_and_ranked_apart():
    results = [("a", "b", 1, 90), ("a", "b", 0, 10), ("z", "y", 1, 50), ("z", "y", 0, 50), ("x", "y", 0.5, 9)]
    ratings = rate(played(*results))
    assert ratings.groups.tolist() == [1, 1, 0, 0, 0]
    assert ratings.on_scale("a", 1200)[0].round().tolist() == [1200, 820, 1200, 1200, 1200]
    assert [each.tolist() for each in ratings.rank_ranges()] == [[1, 2, 1, 1, 1], [1, 2, 3, 3, 3]]


def test_matchmaking_prefers_the_uncertain_and_the_close_and_randomises_sides():
    even = [(a, b, score, 500) for a, b in ("ab", "ac", "bc") for score in (0, 1)]
    random, ratings = np.random.default_rng(4), rate(played(*even, ("a", "d", 1, 2970), ("a", "d", 0, 30)))
    pairs = [choose_pair(ratings, ["a", "b", "c", "new"], random) for _ in range(1000)]
    assert sum("new" in pair for pair in pairs) > 900
    assert 0.44 < sum(pair[0] == "new" for pair in pairs) / sum("new" in pair for pair in pairs) < 0.56
    assert len(set(pairs)) == 12 and all(a != b for a, b in pairs)

    ratings = rate(played(("a", "b", 0.5, 20), ("a", "c", 0.5, 2000)))
    counts = Counter(frozenset(choose_pair(ratings, "abc", random)) for _ in range(1000))
    assert counts[frozenset("ac")] < 80
