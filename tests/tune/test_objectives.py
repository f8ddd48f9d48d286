import json

import numpy as np
import peft
import pytest
import torch
import transformers

import stoker
from stoker.checkpoint.decision_settings import read_decision_settings
from stoker.config import Config
from stoker.tune.merge import merge
from tests.models.families import SMALL
from tests.tiny import save_tiny
from tests.tune.tasks import COLOURS, chat_line, colour_line, colours, events, read_lines, run, write_lines

EXACT = {"kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "threads": 1}


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    """With one wrong label, so that there is something to calibrate."""
    lines = [*colours(18, start=48), colour_line(66, label="blue")]
    return write_lines(tmp_path_factory.mktemp("dev") / "dev.jsonl", lines)


@pytest.fixture(scope="module", params=["label", "pointer"])
def tuned(request, base, files, dev, tmp_path_factory):
    return run(base, files[0], tmp_path_factory.mktemp("out"), dev, objective=request.param, steps=40)


def test_a_readout_is_learnt_and_calibrated(tuned):
    assert events(tuned.output, "dev")[0]["accuracy"] < 0.7
    assert tuned.dev["accuracy"] == 18 / 19
    assert tuned.dev["nll"] < tuned.dev["uncalibrated_nll"]
    assert read_decision_settings(tuned.output / "decisions.json").temperatures["choice"] != 1
    assert not (tuned.output / "checkpoint.pt").exists()


@pytest.mark.parametrize("merged", [False, True])
def test_the_engine_gives_the_trainers_probabilities(tuned, dev, tmp_path, merged):
    if merged:
        merge(Config(model=str(tuned.output)), tmp_path / "merged", dtype="f32")
    expected = [each["probabilities"] for each in read_lines(tuned.output / "dev_answers.jsonl")]
    with stoker.LLM(tmp_path / "merged" if merged else tuned.output, **EXACT) as llm:
        answers = [llm.decide(**each)["answers"]["hue"] for each in read_lines(dev)]
    ours = [list(each["probabilities"].values()) for each in answers]
    np.testing.assert_allclose(np.log(ours), np.log(expected), atol=1e-3, rtol=0)


def test_peft_loads_the_adapter_in_its_layout(tuned, base):
    pointer = (tuned.output / "head.pt").exists()
    model = (transformers.AutoModel if pointer else transformers.AutoModelForCausalLM).from_pretrained(base)
    loaded = peft.PeftModel.from_pretrained(model, tuned.output)
    assert all(each.any() for name, each in loaded.named_parameters() if "lora_B" in name)
    if pointer:
        head = torch.load(tuned.output / "head.pt", weights_only=True)
        assert (head["base"], head["weights"], head["lora"]) == (str(base), "lora", 16)
        assert {name: each.shape[0] for name, each in head["head"].items()} == dict.fromkeys(
            ("q.weight", "q.bias", "k.weight", "k.bias"), 256
        )


def test_soft_targets_are_learnt(base, tmp_path):
    target = {"red": 0.6, "green": 0.3, "blue": 0.1}
    train = write_lines(tmp_path / "train.jsonl", [colour_line(0, target=target)] * 6)
    run(base, train, tmp_path / "out", steps=30)
    entropy = -sum(p * np.log(p) for p in target.values())
    assert events(tmp_path / "out")[-1]["loss"] == pytest.approx(entropy, abs=0.005)


def test_joint_learns_the_chain_and_both_readouts(base, tmp_path):
    lines = [colour_line(index, chains=[f"so {COLOURS[name]}"]) for index, name in enumerate(COLOURS)]
    run(base, write_lines(tmp_path / "train.jsonl", lines), tmp_path / "out", steps=40, learning_rate=1e-2)
    first, *_, last = events(tmp_path / "out")
    assert last["chain_loss"] < 0.6 * first["chain_loss"]
    assert max(last["readout_loss"], last["after_chain_loss"]) < 0.5
    parts = last["readout_loss"] + last["chain_loss"] + last["after_chain_loss"]
    assert last["loss"] == pytest.approx(parts / 2, rel=0.02)


def test_chat_learns_to_reply_and_to_stop(base, tmp_path):
    lines = [chat_line("aaa", "one"), chat_line("zzz", "two")]
    run(base, write_lines(tmp_path / "train.jsonl", lines), tmp_path / "out", steps=50, learning_rate=1e-2)
    assert json.loads((tmp_path / "out/tuning.json").read_text())["run"]["objective"] == "chat"
    with stoker.LLM(tmp_path / "out", **EXACT) as llm:
        replies = llm.chat([each["messages"][:1] for each in lines], temperature=0, max_tokens=8)
    assert [each.text.strip() for each in replies] == ["one", "two"]


NEWER = "lfm3 lfm2_moe nemotron_h granitemoehybrid qwen3_next qwen4_exp_text glm4_moe minimax_m2 deepseek_v3 phi3"


@pytest.mark.parametrize(
    "family",
    [
        "gemma4_text",
        "lfm2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (*NEWER.split(), "muse_glimmer_text", "inkling2_loop_text")
        ),
    ],
)
def test_each_family_is_trained_as_it_is_served(tmp_path, family):
    save_tiny(tmp_path / "base", family, **SMALL[family] | ({"sliding_window": 500} if "gemma" in family else {}))
    train, dev = write_lines(tmp_path / "train.jsonl", colours(6)), write_lines(tmp_path / "dev.jsonl", colours(3, 6))
    run(tmp_path / "base", train, tmp_path / "out", dev, steps=1)
    expected = [each["probabilities"] for each in read_lines(tmp_path / "out/dev_answers.jsonl")]
    with stoker.LLM(tmp_path / "out", **EXACT) as llm:
        ours = [list(llm.decide(**each)["answers"]["hue"]["probabilities"].values()) for each in read_lines(dev)]
    np.testing.assert_allclose(np.log(ours), np.log(expected), atol=1e-3, rtol=0)
