"""`stoker doctor --gpu`, with torch on the CPU standing for the device."""

import json
import subprocess
import sys
import time
from functools import cache

import pytest
import torch
import transformers

from stoker.backends.experts import lookup
from stoker.backends.torch.reference import ReferenceKernels
from stoker.errors import ConfigError
from stoker.graph.cache import DeviceCacheMap
from stoker.tools.bench.device_bandwidth import DeviceLimits
from stoker.tools.bench.invented import QWEN_2B, QWEN_35B
from stoker.tools.doctor import kernels, models, timings
from stoker.tools.doctor.finding import Status
from stoker.tools.doctor.trial import Trial
from tests.backends.torch.tape import Tape, use_tapes
from tests.planning.machines import GIB, machine, program

TRIAL = Trial(machine(ram=4))


def failed(findings):
    return [f"{each.topic} {each.text.partition(':')[0]}" for each in findings if each.status == Status.FAILED]


@cache
def the_35b():
    return QWEN_35B.program()


def test_a_wrong_or_crashing_kernel_is_named(monkeypatch):
    class Faulty(ReferenceKernels):
        def rope(self, *args):
            return 1.01 * super().rope(*args)

        def route(self, *args):
            raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(kernels, "kernels_for", lambda _, dtype: Faulty(dtype))
    monkeypatch.setattr(kernels, "case_names", lambda large=False: ["rope", "route sigmoid", "rms_norm"])
    found = list(kernels.check_share(TRIAL, 0, 1))
    assert failed(found) == ["Kernels rope", "Kernels route sigmoid"]
    assert "1 of 3 cases pass" in found[2].text


def test_a_graph_that_is_not_replayed_is_told_from_a_wrong_model(monkeypatch):
    class Stale(Tape):
        def __call__(self):
            pass

    monkeypatch.setattr("stoker.backends.staged.make_ready", lambda *_: None)
    use_tapes(monkeypatch)
    assert [(each.topic, each.status) for each in models.check_model(TRIAL, "dense")] == [
        ("Graphs", Status.OK),
        ("Models", Status.OK),
    ]
    use_tapes(monkeypatch, Stale)
    assert failed(models.check_model(TRIAL, "dense")) == ["Graphs dense in float16, resident"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["routed experts", "NVFP4 experts"])
def test_slots_that_are_never_filled_fail_the_strategies_that_gather(monkeypatch, name):
    monkeypatch.setattr(lookup, "gather", lambda *_: None)
    found = [each.rpartition(", ")[2] for each in failed(models.check_model(TRIAL, name))]
    assert found in (["offload"], ["offload", "hybrid"])  # hybrid may leave every miss to the CPU


def test_the_dense_model_gets_as_many_sequences_as_fit():
    def sequences(vram):
        return Trial(machine(vram)).plan(False, program("2b"))[1].placement.sequences

    assert sequences(24) == 256 > sequences(7) >= 32
    with pytest.raises(ConfigError, match="does not fit"):
        sequences(2)


@pytest.mark.slow
def test_the_35b_is_capped_to_8_gib():
    plan = Trial(machine(80)).plan(True, the_35b())[1]
    assert (plan.budgets[0].free, plan.placement.memory.context) == (8 * GIB, 65536)
    assert plan.placement.experts.strategy == "offload"
    with pytest.raises(ConfigError, match="RAM holds only"):
        Trial(machine(80, ram=12)).plan(True, the_35b())


@pytest.mark.slow
def test_the_limit_counts_the_weights_that_transformers_has():
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**QWEN_2B.settings))
    layout, best = DeviceCacheMap(program("2b"), "f16").layout, DeviceLimits(1e12, 1e13, 1e10)
    one, many = (timings.decode_limit(program("2b"), layout, count, best) for count in (1, 256))
    assert one == pytest.approx(1e12 / (2 * peer.num_parameters()), rel=0.02)
    assert many == pytest.approx(1e13 / peer.num_parameters(), rel=0.02)


def test_a_model_is_timed_through_the_engine():
    found = list(timings.time_model(TRIAL, True, time.time()))
    assert not failed(found)
    decodes = [each.figures for each in found if "decode_tokens_per_second" in each.figures]
    assert [each["sequences"] for each in decodes] == [1, 4]
    assert all(each["decode_tokens_per_second"] > 0 for each in decodes)


@pytest.mark.slow
def test_the_whole_rehearsal():
    command = [sys.executable, "-m", "stoker", "doctor", "--gpu", "--device", "cpu", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    found = json.loads(done.stdout)["findings"]
    assert ([each for each in found if each["status"] == "FAILED"], done.returncode) == ([], 0)
    assert sum(each["topic"] == "Models" for each in found) == 11
    timed = [each["topic"] for each in found if "tokens" in each["figures"]]
    assert timed == ["2B dense"] * 3 + ["35B MoE"] * 3 + ["transformers"] * 3
