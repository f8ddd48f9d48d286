"""Tiny models through a real control process."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from stoker.errors import StokerError
from tests.fleet.control_process import BRIEF, STAGES, ControlProcess
from tests.fleet.services import wait_for
from tests.lora import edit_config, save_adapter

pytestmark = pytest.mark.slow

REMOTE = {"x-forwarded-for": "127.0.0.2"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, new_backing):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "open").mkdir()
    with ControlProcess(folder, allowed_folder=folder / "open", max_divergence=0.003, **new_backing()) as fleet:
        yield fleet
    assert fleet.processes() == []
    assert "Traceback" not in fleet.output


@pytest.fixture(scope="module")
def first(fleet, tiny_checkpoint):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in BRIEF.items()]
    return fleet.command("submit", tiny_checkpoint[0], *flags, "--wait", "--json")["submission_id"]


def assert_failed_cleanly(fleet, name, reason):
    record = fleet.settled(name)
    assert record["status"] == "failed"
    assert reason in record["reason"]
    assert record["artifact"] is None
    assert fleet.processes(name) == fleet.stored(name) == []


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def test_every_stage_leaves_its_findings_time_and_log(fleet, first):
    record = fleet.command("status", first, "--json")
    assert (record["submission_id"], record["status"], record["ready"]) == ("tiny_v1", "deployed", True)
    assert [(each["name"], each["status"]) for each in record["stages"]] == [(name, "done") for name in STAGES]
    assert all(each["seconds"] > 0 for each in record["stages"])
    assert {line["stage"] for line in fleet.command("logs", first, "--json")} == set(STAGES)
    assert record["model_architecture"] == "LlamaForCausalLM"
    assert record["quality"]["quant"] == "q8_0" and record["quality"]["kl_divergence"] > 0
    assert [file["path"] for file in record["artifact"]["files"]] == ["model/model.gguf"]
    assert (record["stress_check"]["requests"], record["stress_check"]["failed"]) == (2, 0)
    assert [each["batch_size"] for each in record["latencies"]] == [1, 2]
    assert (record["family_friendly_score"], record["safety"]) == (None, None)
    assert "Safety: not scored" in fleet.command("status", first) and "Safety is not scored" in fleet.output
    assert not (fleet.home / "work" / first).exists()
    assert "stress_check" in fleet.command("status", first) and first in fleet.command("status")


def test_a_deployment_that_dies_is_restarted(fleet, first):
    before, [process] = text_of(fleet.chat(first)), fleet.processes(first)
    process.kill()
    wait_for(lambda: "killed by SIGKILL" in str(fleet.record(first)["outage"]))
    wait_for(lambda: "Restarting in 0 s: the process was killed by SIGKILL" in fleet.log(first))
    wait_for(lambda: fleet.record(first)["ready"])
    assert text_of(fleet.chat(first)) == before and fleet.record(first)["outage"] is None
    assert len(fleet.processes(first)) == 1


def test_an_adapter_is_served_from_its_artifact_and_promoted_under_load(fleet, first, tiny_checkpoint, tmp_path):
    base, adapter = shutil.copytree(tiny_checkpoint[0], tmp_path / "base"), tmp_path / "adapter"
    save_adapter(adapter, tiny_checkpoint[1])
    edit_config(adapter, base_model_name_or_path=str(base))
    greedy = BRIEF | {"best_of": 1, "stopping_words": []}
    name = fleet.submit(adapter, "tuned", quant="none", generation_params=greedy)
    with stoker.LLM(str(adapter), threads=1) as llm:
        expected = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=4, temperature=0).text
    fleet.deployed(name)
    shutil.rmtree(base), shutil.rmtree(adapter)
    assert fleet.command("deactivate", name, "--json")["status"] == "inactive"
    assert fleet.processes(name) == [] and fleet.chat(name).status_code == 409
    assert fleet.command("redeploy", name, "--wait", "--json")["status"] == "deployed"
    assert text_of(fleet.chat(name)) == expected != text_of(fleet.chat(first))

    fleet.command("promote", first)
    heard, stop = [], threading.Event()

    def ask_without_pause():
        while not stop.is_set():
            heard.append(text_of(fleet.chat("production")))

    def wait_to_hear(text):
        heard.clear()
        wait_for(lambda: text in heard or any(each.done() for each in clients))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(ask_without_pause) for _ in range(3)]
        try:
            wait_to_hear(text_of(fleet.chat(first)))
            fleet.command("promote", name, "--force")
            wait_to_hear(expected)
            assert fleet.command("rollback", "--json")["submission_id"] == first
            assert fleet.command("teardown", name, "--json")["status"] == "torndown"
            wait_to_hear(text_of(fleet.chat(first)))
        finally:
            stop.set()
    assert [each.exception() for each in clients] == [None] * 3
    assert fleet.processes(name) == fleet.stored(name) == []


def test_a_quantisation_that_loses_too_much_fails(fleet, tiny_checkpoint):
    assert_failed_cleanly(fleet, fleet.submit(tiny_checkpoint[0], "coarse", quant="q4_0"), "quality fell too far")


def test_a_damaged_model_fails_and_its_token_is_kept_nowhere(fleet, tiny_checkpoint, tmp_path):
    token = "hf_notARealTokenForTests"
    model = shutil.copytree(tiny_checkpoint[0], tmp_path / "cut")
    # Its error quotes the token, as a careless library's might.
    (model / "config.json").write_text(json.dumps({"model_type": token}))
    with pytest.raises(StokerError, match=r"cut_v1 is failed: validate: .*\[token\]"):
        fleet.command("submit", model, "--hf-token", token, "--wait")
    assert_failed_cleanly(fleet, "cut_v1", "[token]")
    assert token not in json.dumps(fleet.record("cut_v1")) + fleet.log("cut_v1") + fleet.output
    assert [each for each in fleet.home.rglob("*") if each.is_file() and token.encode() in each.read_bytes()] == []


def test_a_failure_after_deployment_leaves_no_process_or_artifact(fleet, tiny_checkpoint):
    no_room = {"response_template": "a template longer than the window " * 10}
    name = fleet.submit(tiny_checkpoint[0], "cramped", quant="none", formatter=no_room)
    assert_failed_cleanly(fleet, name, "stress_check: 2 of 2 requests failed")


def test_a_remote_adapter_may_not_name_a_base_outside_the_allowed_folders(fleet, tiny_checkpoint):
    save_adapter(adapter := fleet.folder / "open" / "adapter", tiny_checkpoint[1])
    edit_config(adapter, base_model_name_or_path=str(tiny_checkpoint[0]))
    assert_failed_cleanly(fleet, fleet.submit(adapter, "outside", headers=REMOTE), "--allowed-folder")


def test_teardown_ends_a_release_in_progress(fleet, tiny_checkpoint):
    running, queued = (fleet.submit(tiny_checkpoint[0], name, quant="none") for name in ("running", "queued"))
    wait_for(lambda: "Given" in fleet.log(running))
    for name in (queued, running):
        assert fleet.command("teardown", name, "--json")["status"] == "torndown"
        assert fleet.processes(name) == fleet.stored(name) == []
    assert [each["name"] for each in fleet.record(queued)["stages"]] == ["undeploy", "delete"]
