"""RAM and GPUs are shared out by plans, so made-up machines can test it."""

import pytest

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.fleet.local import Allotment, allot
from stoker.planning.plan import ModelOutline
from tests.planning.machines import GIB, machine, program


def fill(model, gpus=(), budget=64, **settings):
    """The GPUs of as many deployments as fit, and the refusal of the next."""
    config, hardware = Config(model=model, max_model_len=2048, kv_reserve_tokens=8192, **settings), machine(*gpus)
    taken = []
    with pytest.raises(ConfigError) as refusal:
        while True:
            taken.append(allot(ModelOutline(config, program(model)), hardware, budget * GIB, taken))
    assert sum(each.ram for each in taken) <= budget * GIB
    assert all(sum(each.gpus.get(gpu.device, 0) for each in taken) <= gpu.free for gpu in hardware.gpus)
    return [list(each.gpus) for each in taken], str(refusal.value)


def test_the_memory_budget_is_never_overdrawn():
    taken, refusal = fill("32b-q4", budget=50)
    assert taken == [[]] * 2
    assert "--memory-budget" in refusal


def test_models_spread_over_the_gpus_and_then_share_them():
    taken, refusal = fill("32b-q4", gpus=(56, 56))
    assert taken == [["cuda:0"], ["cuda:1"]] * 2
    assert "no GPU has room" in refusal


def test_a_model_that_needs_several_gpus_has_them_to_itself():
    assert fill("32b-q4", gpus=(16,) * 4)[0] == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert fill("32b-q4", gpus=(48,) * 3, tensor_parallel_size=2)[0] == [["cuda:0", "cuda:1"]]


def test_gpus_are_named_as_the_control_process_was_given_them():
    given = Allotment(0, {}, {"cuda:1": 1, "cuda:2": 1})
    assert (given.visible_devices(None), given.visible_devices("4, GPU-ab,7")) == ("1,2", "GPU-ab,7")
