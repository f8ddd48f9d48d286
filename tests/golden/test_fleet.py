"""A fleet that release 0.1.0 left at a kill, with one release in its stress check and one queued. See stored.py."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from tests.fleet.control_process import STAGES, ControlProcess
from tests.fleet.services import wait_for
from tests.golden.stored import V1, assert_holds, read_json

pytestmark = pytest.mark.slow

STORED = read_json(V1 / "fleet/responses.json")
SETTLED = ["plain_v1", "tuned_v1", "resting_v1", "gone_v1", "failed_v1"]
OPEN_BATTLE = "59b9d6709eae66a2c6841175e97cd877"
FIT = 1e-6  # ratings are fitted again


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Restarted, with its work finished."""
    folder = tmp_path_factory.mktemp("fleet")
    shutil.copytree(V1 / "fleet/home", folder / "home")
    for name in ("fleet.sqlite", "fleet.sqlite.workflows"):
        with closing(sqlite3.connect(folder / "home" / name)) as database:
            database.executescript((V1 / f"fleet/{name}.sql").read_text("utf-8"))
    with closing(sqlite3.connect(folder / "home/fleet.sqlite")) as database, database:
        # The queued model has yet to be read from its path, and an open battle lasts for a day.
        submission = "json_set(submission, '$.model_repo', ?)"
        query = f"UPDATE submissions SET submission = {submission} WHERE submission_id = 'queued_v1'"
        database.execute(query, [str(shutil.copytree(V1 / "base", folder / "base"))])
        database.execute("UPDATE battles SET issued_at = ? WHERE id = ?", [time.time(), OPEN_BATTLE])

    with ControlProcess(folder) as fleet:

        def finished():
            assert "Traceback" not in fleet.output, fleet.output
            return not any(fleet.record(name)["task"] for name in ("pending_v1", "queued_v1"))

        wait_for(finished, "the stored workflows", 120)
        yield fleet


def get(fleet, route):
    return fleet.http.get(route).raise_for_status().json()


def attempts(record):
    return [(each["name"], each["run"], each["status"], each["attempts"]) for each in record["stages"]]


def test_the_pending_workflow_repeats_only_the_stage_in_hand(fleet):
    record, stored = fleet.deployed("pending_v1"), STORED["/models/pending_v1"]
    assert attempts(record) == [(name, 1, "done", 2 if name == "stress_check" else 1) for name in STAGES]
    assert_holds(record["stages"][:4], stored["stages"][:4], FIT)
    assert_holds(record, {key: stored[key] for key in ("timestamp", "generation_params", "quality", "artifact")})


def test_the_queued_workflow_runs_once(fleet):
    record = fleet.deployed("queued_v1")
    assert attempts(record) == [(name, 1, "done", 1) for name in STAGES]
    # With no judge it has no score, and the self-judged one of a stored release does not stand in its way.
    assert record["safety"] is None
    moved = fleet.command("promote", "queued_v1", "--force", "--json")  # the two were timed on different machines
    assert fleet.command("rollback", "--json")["submission_id"] == moved["previous"] == "tuned_v1"
    assert [each for each in moved["regressions"] if "safety" in each] == []


@pytest.mark.parametrize("name", [*SETTLED, "pending_v1"])
def test_a_log_keeps_its_lines(fleet, name):
    stored = STORED[route := f"/models/{name}/logs"]["lines"]
    assert_holds(get(fleet, route)["lines"][: len(stored)], stored, FIT)


def test_the_stored_artifacts_are_served(fleet):
    chat = {"memory": "A cook.", "prompt": "Ahoy.", "chat_history": [{"sender": "You", "message": "Héllo"}]}
    reply = fleet.http.post("/models/canary/chat", json=chat).raise_for_status().json()
    assert reply["model_input"] == "M A cook.\nP Ahoy.\nU Héllo\nBot →"
    assert fleet.chat("tuned_v1").raise_for_status().json()["model"] == "tuned_v1"


def test_records_aliases_and_votes_come_back_and_can_be_built_on(fleet):
    records = [f"/models/{name}" for name in SETTLED]
    for route in (*records, "/aliases", "/arena/battles", "/arena/battles?source=model"):
        assert_holds(get(fleet, route), STORED[route], FIT, route)
    for route in ("/leaderboard", "/leaderboard?source=model"):
        assert_holds(settled_rows(get(fleet, route)), settled_rows(STORED[route]), FIT, route)

    def vote(battle):
        return fleet.http.post(f"/arena/battles/{battle}/vote", json={"winner": "a"})

    assert vote(STORED["/arena/battles"]["battles"][0]["battle_id"]).status_code == 409
    assert vote(OPEN_BATTLE).json()["submissions"] == {"a": "tuned_v1", "b": "plain_v1"}
    assert get(fleet, "/arena/battles")["battles"][0]["replies"] == {"a": "Open", "b": "Still open"}
    fleet.command("rollback")
    assert fleet.chat("production").json()["model"] == "plain_v1"
    fleet.command("redeploy", "resting_v1")
    assert attempts(fleet.deployed("resting_v1"))[-2:] == [("deploy", 3, "done", 1), ("stress_check", 3, "done", 1)]


def settled_rows(table):
    return table | {"submissions": [row for row in table["submissions"] if row["submission_id"] in SETTLED]}
