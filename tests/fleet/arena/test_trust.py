"""Whose votes may retire a model."""

import sqlite3
from contextlib import closing

import pytest

from stoker.fleet.arena.arena import Arena, retire
from stoker.fleet.arena.battles import Contest
from tests.fleet.front import HELLO, add_votes, ok
from tests.fleet.rig import ADMIN, add_deployed, bare_fleet
from tests.golden.stored import V1, read_json

PROXIED = {"x-forwarded-for": "192.0.2.1"}


@pytest.mark.parametrize(
    ("settings", "stager", "voter", "counts"),
    [
        ({}, {}, {}, False),  # as from a proxy that adds no header
        ({}, PROXIED | ADMIN, PROXIED | ADMIN, True),
        ({"api_key": "k"}, PROXIED | {"x-api-key": "k"}, PROXIED | {"x-api-key": "k"}, True),
        ({}, ADMIN, PROXIED, False),
        ({}, PROXIED, ADMIN, False),
        ({}, ADMIN, {"authorization": "Bearer wrong", "x-api-key": ""}, False),
    ],
)
def test_a_battle_counts_towards_retirement_only_if_stager_and_voter_are_trusted(
    start, monkeypatch, settings, stager, voter, counts
):
    monkeypatch.setattr("stoker.fleet.arena.arena._PERIOD_SECONDS", 3600)
    fleet, http = start(retire_after=100, **settings)
    add_votes(fleet, "ann_v1", "bob_v1", 5, 94)
    battle = ok(http.post("/arena/battles", json=HELLO, headers=stager))
    ok(http.post(f"/arena/battles/{battle['battle_id']}/vote", json={"winner": "tie"}, headers=voter))
    assert ok(http.get("/leaderboard", headers=ADMIN))["num_battles"] == 100
    assert retire(Arena(fleet, None)) == ["ann_v1"] * counts


def test_untrusted_votes_neither_sink_a_model_nor_save_one(tmp_path, backing):
    with bare_fleet(tmp_path, retire_after=100, **backing) as fleet:
        best, even, loser = (add_deployed(fleet, name) for name in ("best", "even", "loser"))
        add_votes(fleet, even, best, 50, 50)
        add_votes(fleet, even, best, 0, 500, trusted=False)
        add_votes(fleet, loser, best, 5, 95)
        add_votes(fleet, loser, best, 500, 0, trusted=False)
        assert retire(Arena(fleet, None)) == [loser]


def test_a_running_arena_sees_each_trusted_vote(tmp_path):
    with bare_fleet(tmp_path, retire_after=30) as fleet:
        pair, arena = (add_deployed(fleet, "loser"), add_deployed(fleet, "best")), Arena(fleet, None)
        for vote in range(30):
            assert retire(arena) == []
            battle = arena.battles.issue(Contest(pair, ("a", "b"), None), trusted=True)
            arena.battles.vote(battle, "a" if vote < 3 else "b", trusted=True)
        assert retire(arena) == ["loser_v1"]


def test_the_first_releases_votes_are_ranked_but_not_trusted(tmp_path):
    with closing(sqlite3.connect(tmp_path / "fleet.sqlite")) as database:
        database.executescript((V1 / "fleet/fleet.sqlite.sql").read_text("utf-8"))
        [(still_open,)] = database.execute("SELECT id FROM battles WHERE voted_at IS NULL")
    stored = read_json(V1 / "fleet/responses.json")["/leaderboard"]["num_battles"]
    with bare_fleet(tmp_path) as fleet:
        arena = Arena(fleet, None)
        arena.battles.vote(still_open, "a", trusted=True)
        assert [arena.leaderboard.standings(each).battles for each in ("human", "trusted")] == [stored + 1, 0]
        assert fleet.record(fleet.store.get("tuned_v1"))["self_judged"]
