"""Stages battles: who meets next, and who is so clearly behind as to be retired."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import httpx2
import numpy as np

from stoker.fleet.arena.battles import Battles, Contest, Source
from stoker.fleet.arena.leaderboard import Leaderboard
from stoker.fleet.arena.ratings import POINTS, PRIOR_DEVIATION, Ratings, win_chance
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.chat import converse
from stoker.server.http.errors import HttpError

# Pairs that seem settled still meet now and then, in case the seeming was luck.
_EVEN_SHARE = 0.1
logger = logging.getLogger("stoker")
# More than a 95% interval's 1.96, because the question is asked again after every few votes.
_STANDARD_ERRORS = 3.0
_PERIOD_SECONDS = 2.0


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


class Arena:
    def __init__(self, fleet: Fleet, http: httpx2.AsyncClient) -> None:
        self.fleet, self.http = fleet, http
        self.battles = Battles(fleet.store.engine)
        self.leaderboard = Leaderboard(fleet, self.battles)
        self._random = np.random.default_rng()

    async def match(self, source: Source, without: str | None = None) -> tuple[str, str]:
        """Two deployments that are ready now."""
        standings = await asyncio.to_thread(self.leaderboard.standings, source)
        chatting = (release.submission_id for release in self.fleet.store.releases("deployed") if release.chats)
        deployed = [name for name in chatting if name != without]
        ready = [name for name in deployed if self.fleet.deployer.address(name)]
        if len(ready) < 2:
            wanted = "two deployed submissions" + (" besides the judge" if without else "")
            down = f" running, and {len(deployed) - len(ready)} down" * (len(deployed) > len(ready))
            message = f"a battle needs {wanted}, and the fleet has {len(ready)}{down}"
            raise HttpError(409, message, code="too_few_models")
        return choose_pair(standings.ratings, ready, self._random)

    async def fight(self, pair: tuple[str, str], form: ChatForm) -> Contest:
        """Both replies come whole and together, so that speed gives neither away."""
        with ExitStack() as leases:
            held = [leases.enter_context(self.fleet.lease(name)) for name in pair]
            tasks = [asyncio.create_task(converse(self.http, *each, form)) for each in held]
            for task in tasks:
                leases.callback(task.cancel)
            first, second = await asyncio.gather(*tasks)
        return Contest(pair, (first.model_output, second.model_output), form)


def retire(arena: Arena) -> list[str]:
    """Returns those that trusted votes have deactivated. One that holds an alias stays, and so does the best."""
    fleet, standings = arena.fleet, arena.leaderboard.standings("trusted")
    ratings, needed, retired = standings.ratings, fleet.config.retire_after, []
    rated = [release for release in fleet.store.releases("deployed") if release.submission_id in ratings.places]
    behind = ratings.behind(_STANDARD_ERRORS)
    for release in rated:
        name = release.submission_id
        place = ratings.places[name]
        ahead = [other for each in rated if behind[place, other := ratings.places[each.submission_id]]]
        if not (ahead and 0 < needed <= standings.rows[name]["num_battles"]) or fleet.store.aliases_of(name):
            continue
        # A model that has been redeployed gets a whole new run.
        if (battles := arena.battles.trusted_since(name, release.deployed_at or 0)) < needed:
            continue
        leader = max(ahead, key=lambda other: ratings.strengths[other])
        gap = POINTS * (ratings.strengths[leader] - ratings.strengths[place])
        reason = f"retired by the arena: {gap:.0f} points behind {ratings.names[leader]} after {battles} battles"
        fleet.deactivate(name, reason)
        retired.append(name)
    return retired


async def keep_house(arena: Arena, stopping: asyncio.Event) -> None:
    """Retires models, and forgets the battles that got no vote, until `stopping` is set."""
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _PERIOD_SECONDS)
            return
        try:
            await asyncio.to_thread(arena.battles.expire)
            await asyncio.to_thread(retire, arena)
        except Exception as error:  # such as a database that is away for a while
            logger.warning("The arena could not check for models to retire, and will try again: %s", error)
