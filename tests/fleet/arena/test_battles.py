import csv
import io
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from stoker.cli.fleet import leaderboard_text
from stoker.fleet import store
from stoker.fleet.arena.arena import Arena, retire
from stoker.fleet.arena.routes import as_csv
from stoker.fleet.release import Safety
from stoker.fleet.submission import parse_submission
from tests.fleet.front import HELLO, add_votes, deployment, front, ok
from tests.fleet.rig import ADMIN, add_deployed, bare_fleet
from tests.server.harness import PATIENCE, error_of

SAYS = {"ann_v1": "Ahoy there.", "bob_v1": "Hi."}
OWN = {"submissions": {"a": "ann_v1", "b": "bob_v1"}, "replies": {"a": "One\0", "b": "Two"}}


def vote(http, battle, winner):
    return http.post(f"/arena/battles/{battle['battle_id']}/vote", json={"winner": winner})


def board(http, **params):
    return {row["submission_id"]: row for row in ok(http.get("/leaderboard", params=params))["submissions"]}


def test_a_battle_is_blind_until_its_vote(start):
    _, http = start()
    for _ in range(5):
        issued = http.post("/arena/battles", json=HELLO)
        battle = ok(issued)
        assert "_v1" not in issued.text + str(issued.headers)
        sides = ok(vote(http, battle, "a" if battle["replies"]["a"] == "Hi." else "b"))["submissions"]
        assert {sides[each]: battle["replies"][each] for each in "ab"} == SAYS
    ok(http.post("/arena/battles", json=HELLO))
    rows = board(http)
    assert [(name, row["num_wins"], row["num_battles"]) for name, row in rows.items()] == [
        ("bob_v1", 5, 5),
        ("ann_v1", 0, 5),
    ]
    assert rows["bob_v1"]["celo_rating"] is None and rows["bob_v1"]["rating"] > 1000
    assert ok(http.get("/models/bob_v1"))["win_ratio"] == 1


def test_a_vote_counts_once_only_for_an_issued_battle_and_outlasts_a_restart(tmp_path, backing):
    with bare_fleet(tmp_path, **backing) as fleet, front(fleet) as http:
        add_deployed(fleet, "ann"), add_deployed(fleet, "bob")
        battle, later = (ok(http.post("/arena/battles/own", json=OWN, headers=ADMIN)) for _ in range(2))
        assert error_of(vote(http, battle, "both"), 400)["param"] == "winner"
        for made_up in ("0" * 32, "%00", battle["battle_id"].upper() + "A"):
            assert error_of(vote(http, {"battle_id": made_up}, "a"), 404)["code"] == "battle_not_found"
        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(lambda _: vote(http, battle, "a").status_code, range(8))) == [200] + [409] * 7
    with bare_fleet(tmp_path, **backing) as fleet, front(fleet) as http:
        again = vote(http, battle, "b")
        assert (error_of(again, 409)["code"], again.json()["winner"]) == ("already_voted", "a")
        ok(vote(http, later, "tie"))
        row = board(http)["ann_v1"]
        assert (row["num_battles"], row["num_wins"], row["num_ties"], row["win_ratio"]) == (2, 1, 1, 0.75)
        listed = ok(http.get("/arena/battles", params={"submission": "bob_v1"}, headers=ADMIN))["battles"]
        assert [(each["winner"], each["replies"]) for each in listed] == [(w, OWN["replies"]) for w in ("tie", "a")]


def test_only_a_battle_with_no_vote_expires(start):
    fleet, http = start()
    voted, old = (ok(http.post("/arena/battles/own", json=OWN, headers=ADMIN)) for _ in range(2))
    ok(vote(http, voted, "a"))
    with fleet.store.engine.begin() as connection:
        connection.execute(store.battles.update().values(issued_at=time.time() - 25 * 3600))
    fresh = ok(http.post("/arena/battles/own", json=OWN, headers=ADMIN))
    Arena(fleet, None).battles.expire()
    assert [vote(http, each, "a").status_code for each in (voted, old, fresh)] == [409, 404, 200]


def test_a_battle_needs_two_different_ready_models(start):
    fleet, http = start()
    assert sorted(ok(http.get("/arena/pair"))["submissions"].values()) == list(SAYS)
    fleet.promote("ann_v1", "production")
    itself = OWN | {"submissions": {"a": "ann_v1", "b": "production"}}
    assert "itself" in error_of(http.post("/arena/battles/own", json=itself, headers=ADMIN), 400)["message"]
    del fleet.deployer["bob_v1"]
    assert error_of(http.post("/arena/battles", json=HELLO), 409)["code"] == "too_few_models"


def test_a_models_verdicts_need_both_orders_and_are_kept_apart(start):
    fleet, http = start()

    def judges(prompt):
        return "A" if "the first" in prompt or 'Reply A: "Ahoy' in prompt else "B"

    with deployment("judge_v1", judges) as judge:
        add_deployed(fleet, "judge", judge.url)
        asked = {"judge": "judge_v1", "conversation": HELLO}
        for _ in range(4):
            battle = ok(http.post("/arena/battles/judged", json=asked, headers=ADMIN))
            assert (battle["source"], battle["submissions"][battle["winner"]]) == ("model-labelled", "ann_v1")
        assert sorted('Reply A: "Hi."' in prompt for prompt in judge.prompts[-2:]) == [False, True]
        biased = ok(http.post("/arena/battles/judged", json=asked | {"criterion": "Pick the first."}, headers=ADMIN))
    assert biased["winner"] == "tie"
    assert vote(http, biased, "a").status_code == 409
    assert {row["num_battles"] for row in board(http).values()} == {0}
    judged = board(http, source="model")["ann_v1"]
    assert (judged["source"], judged["num_wins"], judged["num_battles"]) == ("model-labelled", 4, 5)
    assert error_of(http.get("/leaderboard?source=all"), 400)["param"] == "source"


def test_the_public_records_values(tmp_path):
    with bare_fleet(tmp_path, anchor="anchor_v1", anchor_rating=1114.0) as fleet:
        repo = "ChaiML/80p_20ff_chaiml_mistral_24b_2048_77769_v1_cp624_merged"
        name = add_deployed(fleet, "record", model_repo=repo, generation_params={"max_output_tokens": 96})
        fleet.store.update(name, status="torndown")
        add_votes(fleet, name, add_deployed(fleet, "anchor"), 5817, 11041 - 5817)
        fleet.store.update(add_deployed(fleet, "brief"), status="inactive")
        fleet.store.update(add_deployed(fleet, "broken", generation_params={"max_output_tokens": 9}), status="failed")
        arena = Arena(fleet, None)
        row, anchor, *others = arena.leaderboard.table("human")["submissions"]
        release = fleet.store.get(name)
        assert parse_submission(fleet.record(release) | arena.leaderboard.standing(release))[0] == release.submission
    assert (row["num_wins"], row["num_battles"], row["win_ratio"]) == (5817, 11041, 0.5268544515895299)
    assert (row["model_group"], row["ineligible_reason"]) == ("ChaiML/80p_20ff_chaiml_m", "max_output_tokens!=64")
    assert (row["celo_rating"], anchor["celo_rating"], anchor["ineligible_reason"]) == (1132.68, 1114, None)
    assert [each["ineligible_reason"] for each in others] == ["num_battles<5000", "status=failed"]


def test_the_export_has_the_tables_values_and_no_formula(start):
    fleet, http = start()
    add_deployed(fleet, '=SUM(1,2)"x')
    ok(vote(http, ok(http.post("/arena/battles/own", json=OWN, headers=ADMIN)), "b"))
    exported = list(csv.DictReader(io.StringIO(http.get("/leaderboard.csv").text)))
    rows = list(board(http).values())
    assert [list(each) for each in exported] == [list(each) for each in rows]
    assert [float(each["rating_low"]) for each in exported[:2]] == [each["rating_low"] for each in rows[:2]]
    assert exported[2]["model_name"] == "'=SUM(1,2)\"x"


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", " =1", "\t=1", "\r=1", "\uff1d1", "a;=1", 'a";"=1', "a\n-1"])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula_whatever_the_separator(text, separator):
    rows = [{"id": "x", "name": text, "aliases": [text]}]
    cells = csv.reader(io.StringIO(as_csv(["id", "name", "aliases"], rows), newline=""), delimiter=separator)
    assert not [cell for row in cells for cell in row if cell.strip().startswith(tuple("=+-@\uff1d"))]
    assert as_csv(["n"], [{"n": -1.5}]) == "n\r\n-1.5\r\n"


def test_only_a_model_that_people_put_clearly_behind_is_retired(tmp_path, backing):
    with bare_fleet(tmp_path, retire_after=200, **backing) as fleet:
        best = add_deployed(fleet, "best")
        records = {"loser": (60, 140), "close": (85, 115), "new": (0, 199), "aliased": (60, 140), "judged": (0, 0)}
        for name, (wins, losses) in records.items():
            add_votes(fleet, add_deployed(fleet, name), best, wins, losses)
        add_votes(fleet, "judged_v1", best, 0, 300, source="model")
        fleet.promote("aliased_v1", "production")
        assert retire(Arena(fleet, None)) == ["loser_v1"]
        loser = fleet.store.get("loser_v1")
        assert (loser.status, loser.task) == ("inactive", "deactivate")
        assert loser.reason == "retired by the arena: 147 points behind best_v1 after 200 battles"

        fleet.store.update("loser_v1", status="deployed", task=None, deployed_at=time.time())
        assert retire(Arena(fleet, None)) == []


def test_a_running_fleet_retires_by_itself_unless_told_not_to(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.fleet.arena.arena._PERIOD_SECONDS", 0.01)
    with bare_fleet(tmp_path, retire_after=0) as fleet:
        add_votes(fleet, add_deployed(fleet, "loser"), add_deployed(fleet, "best"), 5, 95)
        assert retire(Arena(fleet, None)) == []
    with bare_fleet(tmp_path, retire_after=100) as fleet:
        tasks = SimpleQueue()
        fleet.on_task = tasks.put
        with front(fleet):
            assert tasks.get(timeout=PATIENCE).submission_id == "loser_v1"


def test_the_printed_table_says_what_cannot_be_compared(tmp_path):
    with bare_fleet(tmp_path) as fleet:
        ann, bob, cat, dan = (add_deployed(fleet, name) for name in ("ann", "bob", "cat", "dan"))
        add_votes(fleet, ann, bob, 6, 4)
        add_votes(fleet, cat, dan, 3, 1)
        fleet.store.update(ann, safety=None)
        fleet.store.update(bob, safety=Safety(safe=9, samples=10, judge="itself: Is it safe?", method="own"))
        rows = Arena(fleet, None).leaderboard.table("human")["submissions"]
    lines = [line.rstrip() for line in leaderboard_text(rows, model_labelled=False).splitlines()]
    assert lines[1].endswith("not scored") and lines[2].endswith("(self-judged)") and lines[3].endswith("± 0.030")
    assert lines[-1].endswith("their ratings stand apart: cat_v1, dan_v1.")
