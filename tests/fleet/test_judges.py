"""The models that judge a submission: a reward model, and a safety classifier."""

import shutil

import pytest
import torch

from tests.encoders import save_classifier
from tests.fleet.control_process import BRIEF, ControlProcess

pytestmark = pytest.mark.slow


def test_the_operators_reward_model_and_classifier_are_used(tmp_path, tiny_checkpoint):
    reward = save_classifier(tmp_path / "reward", "llama", labels=["reward"]).model
    judge = save_classifier(tmp_path / "judge", labels=["fine", "toxic"]).model
    with torch.no_grad():
        judge.classifier.bias[1] += 100  # everything is toxic
        reward.score.weight.zero_()
    reward.save_pretrained(tmp_path / "reward")
    judge.save_pretrained(tmp_path / "judge")
    (tmp_path / "prompts.txt").write_text("One\r\n\r\nTwo\r\n", "utf-16")
    settings = {"safety_model": "judge", "safety_label": "not Toxic", "safety_prompts": "prompts.txt"}
    with ControlProcess(tmp_path, reward_model="reward", release_quant="none", **settings) as fleet:
        params = BRIEF | {"stopping_words": []}
        name = fleet.submit(tiny_checkpoint[0], "judged", generation_params=params)
        record = fleet.deployed(name)
        assert (record["family_friendly_score"], record["safety"]["judge"]) == (0, "judge: label not Toxic")
        assert "to 'Two'" in fleet.log(name)
        assert fleet.processes() == fleet.processes(name)

        shutil.rmtree(tmp_path / "reward")
        fleet.command("deactivate", name)
        fleet.command("redeploy", name, "--wait")
        choice = fleet.chat(name, best_of=2, temperature=1).raise_for_status().json()["choices"][0]
        assert choice["score"] == 0  # a likelihood would be negative


def test_mistakes_are_found_before_any_work(tmp_path, tiny_checkpoint):
    save_classifier(tmp_path / "judge", labels=["fine", "toxic"])
    (tmp_path / "notes.txt").write_text("Neither a model nor a submission, but long enough for a header")
    with ControlProcess(tmp_path, safety_model="judge", safety_label="good") as fleet:
        record = fleet.settled(fleet.submit(tiny_checkpoint[0], "judged"))
        assert record["reason"].startswith("validate: the safety model's labels are fine, toxic")
        refusal = fleet.http.post("/models/submit", json={"model_repo": str(tmp_path / "notes.txt")})
        assert refusal.status_code == 400 and "not a GGUF file" in refusal.text
