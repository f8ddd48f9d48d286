"""An encoder with heads, through a real control process."""

import pytest

import stoker
from tests.decisions.evaluation.samples import run
from tests.fleet.control_process import STAGES, ControlProcess
from tests.tune.encoder.tickets import WORDS, save_encoder, write_tickets

pytestmark = pytest.mark.slow


def test_it_is_released_as_stored_or_quantised_and_stays_out_of_the_arena(tmp_path):
    encoder, train = save_encoder(tmp_path / "encoder"), write_tickets(tmp_path / "train.csv", 90)
    run("tune", encoder, train, "--label-column", "team", "--threads", 1, "-o", tuned := tmp_path / "tuned")
    body = {"state": "the cat", "questions": {"team": {"type": "choice", "criteria": dict.fromkeys(WORDS)}}}
    with stoker.LLM(tuned, threads=1) as llm:
        expected = llm.decide(**body)["answers"]["team"]["probabilities"]
    with ControlProcess(tmp_path) as fleet:
        for fields, tolerance in (({}, 1e-9), ({"quant": "q8_0"}, 0.05)):
            record = fleet.deployed(name := fleet.submit(tuned, "tickets", **fields))
            assert [(each["name"], each["status"]) for each in record["stages"]] == [(each, "done") for each in STAGES]
            assert [each["batch_size"] for each in record["latencies"]] == [1, 2]
            answer = fleet.http.post("/v1/systemone", json=body | {"model": name}).json()["answers"]["team"]
            assert answer["probabilities"] == pytest.approx(expected, abs=tolerance)
        assert record["quality"]["kl_divergence"] > 0
        battle = fleet.http.post("/arena/battles", json={"chat_history": [{"sender": "You", "message": "Hi"}]})
        assert "the fleet has 0" in battle.text
