import pytest

import stoker
from stoker.config import Config
from stoker.llm import loading as model
from stoker.llm.assembly import assemble_in_child
from stoker.llm.bundle import open_bundle
from stoker.planning.planner import plan_model
from stoker.system.progress import no_progress
from tests.planning.machines import machine, plan
from tests.tiny import random_tokens, save_tiny


def test_a_child_process_and_a_card_too_small_to_use_change_no_reply(tmp_path, monkeypatch, caplog):
    save_tiny(tmp_path)

    def reply():
        with stoker.LLM(str(tmp_path), device="auto", kv_cache_memory=1 << 24) as llm:
            return llm.generate(random_tokens(20), max_tokens=8, temperature=0).choices[0].token_ids

    monkeypatch.setattr(model, "find_hardware", lambda _: machine(ram=4))
    expected = reply()
    monkeypatch.setattr(model, "find_hardware", lambda _: machine(0.25, ram=4))
    monkeypatch.setattr(model, "runs_in_child", lambda _: True)
    monkeypatch.setattr(model, "assemble", None)
    assert reply() == expected
    assert "running on the CPU alone" in caplog.text


def test_a_gpu_or_several_ranks_run_in_a_child_process():
    plans = plan("2b", machine()), plan("2b", machine(24)), plan("2b", machine(), tensor_parallel_size=2)
    assert [model.runs_in_child(each) for each in plans] == [False, True, True]


def test_a_child_is_not_restarted_on_other_weights(tmp_path):
    save_tiny(tmp_path)
    bundle = open_bundle(Config(model=str(tmp_path), kv_cache_memory=1 << 24))
    planned = plan_model(bundle.outline, machine(ram=4))
    save_tiny(tmp_path, "qwen2")
    with pytest.raises(stoker.ModelError, match="its files have changed"):
        assemble_in_child(bundle.config, bundle.pins, bundle.identity, planned, no_progress)
