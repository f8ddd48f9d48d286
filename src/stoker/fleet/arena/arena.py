"""Stages battles."""

import asyncio
from contextlib import ExitStack

import httpx2
import numpy as np

from stoker.fleet.arena.battles import Battles, Contest, Source
from stoker.fleet.arena.leaderboard import Leaderboard
from stoker.fleet.arena.matchmaking import choose_pair
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.fleet import Fleet
from stoker.fleet.gateway.chat import converse
from stoker.server.http.errors import HttpError


class Arena:
    def __init__(self, fleet: Fleet, http: httpx2.AsyncClient) -> None:
        self.fleet, self.http = fleet, http
        self.battles = Battles(fleet.store.engine)
        self.leaderboard = Leaderboard(fleet, self.battles)
        self._random = np.random.default_rng()

    async def match(self, source: Source, without: str | None = None) -> tuple[str, str]:
        """Two deployments that are ready now."""
        standings = await asyncio.to_thread(self.leaderboard.standings, source)
        deployed = (release.submission_id for release in self.fleet.store.releases("deployed"))
        ready = [name for name in deployed if name != without and self.fleet.deployer.address(name)]
        if len(ready) < 2:
            wanted = "two deployed submissions" + (" besides the judge" if without else "")
            raise HttpError(409, f"a battle needs {wanted}, and the fleet has {len(ready)}", code="too_few_models")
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
