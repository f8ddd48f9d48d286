"""Chooses who meets next."""

from collections.abc import Sequence

import numpy as np

from stoker.fleet.arena.ratings import PRIOR_DEVIATION, Ratings, win_chance

# Pairs that seem settled still meet now and then, in case the seeming was luck.
_EVEN_SHARE = 0.1


def choose_pair(ratings: Ratings, candidates: Sequence[str], random: np.random.Generator) -> tuple[str, str]:
    """Draws a pair in proportion to what one more battle would tell of its gap. Either may come first."""
    size = len(candidates)
    strengths, covariance = np.zeros(size), PRIOR_DEVIATION**2 * np.eye(size)
    known = [at for at, name in enumerate(candidates) if name in ratings.places]
    places = [ratings.places[candidates[at]] for at in known]
    strengths[known] = ratings.strengths[places]
    covariance[np.ix_(known, known)] = ratings.covariance[np.ix_(places, places)]

    own, distinct = np.diag(covariance), 1 - np.eye(size)
    variance = np.maximum(own[:, None] + own[None, :] - 2 * covariance, 0)
    chance = win_chance(strengths[:, None] - strengths[None, :])
    gain = np.log1p(variance * chance * (1 - chance)) * distinct
    shares = (1 - _EVEN_SHARE) * gain / gain.sum() + _EVEN_SHARE * distinct / distinct.sum()
    first, second = divmod(int(random.choice(size * size, p=shares.ravel())), size)
    return candidates[first], candidates[second]
