"""Deactivates the models that people's votes have put clearly behind."""

import asyncio
import logging
from contextlib import suppress

from stoker.fleet.arena.arena import Arena
from stoker.fleet.arena.ratings import POINTS

logger = logging.getLogger("stoker")

# More than a 95% interval's 1.96, because the question is asked again after every few votes.
_STANDARD_ERRORS = 3.0
_PERIOD_SECONDS = 2.0


def retire(arena: Arena) -> list[str]:
    """Returns those that it deactivated. One that holds an alias stays, and so does the best."""
    fleet, standings = arena.fleet, arena.leaderboard.standings()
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
        if (battles := arena.battles.count_since(name, release.deployed_at or 0)) < needed:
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
