"""`kill -9` of the control process, in the middle of every stage."""

from pathlib import Path

import httpx
import pytest

from tests.fleet.control_process import STAGES, ControlProcess
from tests.fleet.services import wait_for

pytestmark = pytest.mark.slow

REMOVALS = ["undeploy", "delete"]
CHAT = {"chat_history": [{"sender": "You", "message": "Hi"}]}


def test_a_restart_finishes_the_work_once_and_keeps_every_vote(tmp_path, backing, tiny_checkpoint):
    model, _ = tiny_checkpoint
    with ControlProcess(tmp_path, [Path(__file__).with_name("pausing.py")], **backing) as fleet:
        steady, rival = (fleet.submit(model, name, quant="none") for name in ("steady", "rival"))
        fleet.deployed(steady), fleet.deployed(rival)
        fleet.command("promote", steady)
        battles = [fleet.http.post("/arena/battles", json=CHAT).json()["battle_id"] for _ in STAGES + REMOVALS]
        fleet.command("teardown", rival)

        def kill_in(stage, following):
            wait_for((tmp_path / "paused").exists, stage)
            assert fleet.record(name)["stages"][-1]["name"] == stage
            earlier, vote = fleet.processes(), f"/arena/battles/{battles.pop()}/vote"
            assert len(fleet.processes(name)) <= 1 and len(fleet.processes(steady)) <= 1
            (tmp_path / "paused").unlink()
            (tmp_path / "pause").write_text(f"{name} {following}")
            assert fleet.http.post(vote, json={"winner": "a"}).is_success
            fleet.kill_and_restart()
            assert not set(earlier) & set(fleet.processes())
            assert fleet.http.post(vote, json={"winner": "b"}).status_code == 409

        (tmp_path / "pause").write_text("victim_v1 validate")
        name = fleet.submit(model, "victim", formatter={})
        for stage, following in zip(STAGES, [*STAGES[1:], "undeploy"], strict=True):
            kill_in(stage, following)
        record = fleet.deployed(name)
        assert [(each["name"], each["status"], each["attempts"]) for each in record["stages"]] == [
            (stage, "done", 2) for stage in STAGES
        ]
        assert len(fleet.processes(name)) == len(fleet.processes(steady)) == 1
        assert fleet.chat(name).is_success and fleet.chat("production").is_success

        with pytest.raises(httpx.ReadTimeout):
            fleet.http.post(f"/models/{name}/teardown", timeout=httpx.Timeout(60, read=1))
        kill_in("undeploy", "delete")
        kill_in("delete", "nothing")
        assert fleet.settled(name)["status"] == "torndown"
        assert fleet.processes(name) == fleet.stored(name) == []
        assert fleet.record(steady)["num_battles"] == len(STAGES + REMOVALS)

        wait_for(lambda: fleet.record(steady)["ready"])
        fleet.process.kill()
        wait_for(lambda: not fleet.processes(), "the deployments to follow the control process")
    assert "Traceback" not in fleet.output


def test_a_stop_by_signal_fails_nothing(tmp_path, tiny_checkpoint):
    with ControlProcess(tmp_path) as fleet:
        name = fleet.submit(tiny_checkpoint[0], "stopped", quant="none")
        wait_for(lambda: fleet.processes(name))
    assert (fleet.process.returncode, fleet.processes()) == (0, [])
    with fleet:
        fleet.deployed(name)
    assert "Traceback" not in fleet.output


def test_a_deployment_that_cannot_be_brought_back_says_why(tmp_path, tiny_checkpoint):
    with ControlProcess(tmp_path) as fleet:
        name = fleet.deployed(fleet.submit(tiny_checkpoint[0], "large", quant="none"))["submission_id"]
    with ControlProcess(tmp_path, memory_budget="1M") as fleet:
        wait_for(lambda: "cannot be restarted yet: it needs" in fleet.record(name)["outage"])
        assert "of the memory budget" in fleet.command("status", name)
        assert "(restarting)" in fleet.command("leaderboard")
