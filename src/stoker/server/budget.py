"""Keeping loaded models within the budget as their caches fill. It decides, and the pool acts."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.engine.cache.blocks import CacheLimit


class Holder(NamedTuple):
    """A model that is loaded or loading. `fixed` is what it holds with an empty cache."""

    fixed: int
    running: int  # bytes of cache
    idle: int
    busy_since: float | None  # when its oldest request came
    last_used: float
    paused: bool = False


def overdraft(holders: Sequence[Holder], budget: int) -> int:
    """By how much they are over the budget without their idle prefixes. Only unloading a model cures that."""
    return sum(each.fixed + each.running for each in holders) - budget


def cache_limits(holders: Sequence[Holder], budget: int) -> list[CacheLimit]:
    """Running sequences come first, by the age of their model's requests, and then the latest idle prefixes.

    A model that has no request can be unloaded at once, so it takes no room from running sequences.
    """
    ages = {at: each.busy_since for at, each in enumerate(holders) if each.busy_since is not None}
    busy = sorted(ages, key=ages.__getitem__)
    room, running = budget - sum(holders[at].fixed for at in busy), {}
    for place, at in enumerate(busy):
        waits = place > 0 and (holders[at].paused or holders[at].running > max(0, room))
        running[at] = 0 if waits else max(1, room)
        room -= 0 if waits else holders[at].running

    spare, idle = max(0, -overdraft(holders, budget)), {}
    for at in sorted(range(len(holders)), key=lambda at: (at not in running, -holders[at].last_used)):
        idle[at] = spare
        spare -= min(spare, holders[at].idle)
    return [CacheLimit(running.get(at, max(1, room)), idle[at]) for at in range(len(holders))]
