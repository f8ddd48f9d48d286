"""Decision settings, tuning folders, merged folders and experiments from release 0.1.0. See stored.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import stoker
from tests.decisions.evaluation.samples import read_lines, run
from tests.golden.stored import ON_CPU, V1, assert_holds, assert_keeps_keys, read_json

QUESTIONS, ANSWERS = read_json(V1 / "data/questions.json"), read_json(V1 / "model-answers.json")
TUNE = """tune base data/train.jsonl --dev data/dev.jsonl --steps 6 --rank 1 --batch-size 3 --learning-rate 0.02
--dev-passes 3 --save-every 3 --shuffle-options --device cpu --threads 1"""
ROUNDING = 1e-4  # another processor's


def load(model, **settings):
    return stoker.LLM(model, device="cpu", threads=1, kv_cache_memory="16MiB", **settings)


def assert_answers_as(name, llm, adapter=None):
    response = llm.decide("7 gggggg", QUESTIONS, adapter=adapter, thinking="never")
    assert_holds(response["answers"], ANSWERS[name], ROUNDING)


@pytest.mark.parametrize("model", ["base", "tuned", "merged", "plan.run/model"])
def test_a_folder_answers_as_it_did(model):
    with load(model) as llm:
        assert_answers_as(model, llm)


def test_a_pointer_head_answers_as_it_did():
    with load("base", lora={"pointer": "tuned-pointer"}) as llm:  # head.pt names the base by its old path
        assert_answers_as("tuned-pointer", llm, "pointer")


@pytest.mark.parametrize("place", ["flag", "folder", "gguf"])
def test_every_decision_setting_is_in_force(place):
    if place == "folder":
        shutil.copy("decisions.json", "base")
    stored = read_json("decisions.json")
    spelt_out = {key: value for key, value in stored.items() if key not in ("version", "layout") and "temp" not in key}
    model = "calibrated.gguf" if place == "gguf" else "base"
    with load(model, **({"decisions": "decisions.json"} if place == "flag" else {})) as llm:
        assert_answers_as("calibrated.gguf" if place == "gguf" else "calibrated", llm)
        answers = llm.decide("2 bbbbbb", QUESTIONS)["answers"]
        assert answers == llm.decide("2 bbbbbb", QUESTIONS, **spelt_out)["answers"]
    assert [name for name, each in answers.items() if "thinking" in each] == ["odd"]
    assert answers["odd"]["temperature"] == stored["thinking_temperatures"]["noul"]


def test_a_finished_run_is_known_as_one():
    with pytest.raises(stoker.ConfigError, match="holds a finished run"):
        run(*TUNE.split(), "-o", "tuned")


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_result_of_a_whole_one(folder):
    stopped, whole = folder / "tuning-stopped", folder / "tuned"
    checkpointed = read_lines(stopped / "metrics.jsonl")[:5]
    assert checkpointed[-1]["step"] == 3
    assert run(*TUNE.split(), "-o", stopped) == 0

    log = read_lines(stopped / "metrics.jsonl")
    assert log[:5] == checkpointed  # a step that was redone would have another time
    expected_log, record = read_lines(whole / "metrics.jsonl"), read_json(whole / "tuning.json")
    for each in (*expected_log, record["result"]):
        del each["seconds"]
    assert_holds(log, expected_log, ROUNDING)
    assert_holds(read_json(stopped / "tuning.json"), record, ROUNDING)
    assert_keeps_keys(*(read_lines(each / "dev_answers.jsonl") for each in (stopped, whole)))
    assert_keeps_keys(*(read_json(each / "decisions.json") for each in (stopped, whole)))
    weights = load_file(stopped / "adapter_model.safetensors")
    for name, expected in load_file(whole / "adapter_model.safetensors").items():
        np.testing.assert_allclose(weights[name], expected, atol=ROUNDING, rtol=0)


def test_a_tuning_folder_merges_over_its_earlier_merge():
    Path("merged/model.safetensors").unlink()
    assert run("merge", "tuned", "-o", "merged", "--overwrite") == 0
    assert_keeps_keys(read_json("merged/merged.json"), read_json(V1 / "merged/merged.json"))
    with load("merged") as llm:
        assert_answers_as("merged", llm)


def test_chains_resume_from_their_partial_file(folder):
    partial = folder / "chains.jsonl.partial"
    # Seeded work that was redone would come out the same, so the copy is marked.
    partial.write_text(partial.read_text().replace('"chains": []', '"chains": ["stored"]'))
    done = [each["record"] for each in read_lines(partial)]
    flags = ("--samples", 6, "--budget", 150, "--seed", 3)
    assert run("chains", "base", "data/train.jsonl", "-o", "chains.jsonl", *flags, *ON_CPU) == 0
    lines = read_lines(folder / "chains.jsonl")
    assert lines[:3] == done
    assert [each["id"] for each in lines] == [f"n{index}" for index in range(6)]
    assert all("chains" in each["questions"]["hue"] for each in lines)
    assert not partial.exists()


def rerun_experiment():
    """The stages that ran."""
    stored = read_lines(V1 / "plan.run/events.jsonl")
    assert run("experiment", "plan.toml") == 0
    events = read_lines(Path("plan.run/events.jsonl"))
    assert events[: len(stored)] == stored
    return [each["stage"] for each in events[len(stored) :] if each["event"] == "started"]


def test_an_experiment_redoes_nothing_and_gives_its_results_again(folder):
    assert rerun_experiment() == []
    stored = read_json(V1 / "plan.run/results.json")
    stored |= {"model": str(folder / "plan.run/model"), "stages": [s | {"skipped": True} for s in stored["stages"]]}
    assert_holds(read_json("plan.run/results.json"), stored)


@pytest.mark.slow
def test_an_experiment_goes_on_from_its_stored_stages():
    records = ["merge.json", "calibrate.json", "evaluate/tuned.json"]
    for name in records:
        Path("plan.run", name).unlink()
    assert rerun_experiment() == ["merge", "calibrate", "evaluate tuned"]
    for name in (*records, "results.json"):
        assert_keeps_keys(read_json(Path("plan.run", name)), read_json(V1 / "plan.run" / name))
    with load("plan.run/model") as llm:
        assert_answers_as("plan.run/model", llm)
