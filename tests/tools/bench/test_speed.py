import json

import pytest
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from stoker.cli import app
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Cost
from stoker.llm.bundle import open_program
from stoker.tools.bench.limits import MachineLimits
from stoker.tools.bench.report import read_report
from stoker.tools.bench.speed import Grid, measure_speed, shares_of_limits, step_work
from tests.models.families import SMALL
from tests.tiny import oracle_logprobs, random_tokens, save_tiny


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny(folder, "qwen3_5_moe_text", **SMALL["qwen3_5_moe_text"])
    return str(folder)


def test_the_command_prints_and_saves_every_case(hybrid, tmp_path):
    flags = ["--depth", "0,70", "--batch", "1,3", "--prefill-tokens", "20", "--decode-tokens", "3", "--rounds", "2"]
    done = CliRunner().invoke(app, ["bench", "speed", hybrid, *flags, "--profile", "-o", str(tmp_path / "a.json")])
    assert done.exit_code == 0, done.exception
    report = read_report(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["version"] == 1
    assert [case.name for case in report.cases][3:] == [
        "prefill at depth 70",
        "decode at depth 70, batch 1",
        "decode at depth 70, batch 3",
    ]
    for case in report.cases:
        assert case.name in done.stdout and len(case.metrics["speed"].rounds) == 2
        assert case.details["memory_share"] > 0 and case.details["multiply_add_share"] > 0
        assert {"delta_rule", "attention", "experts", "head", "scheduling"} <= set(case.profile)


def test_each_round_is_judged_by_the_limits_beside_it():
    readings = [MachineLimits(read, 10, 100) for read in (80, 40, 30, 40)]
    shares = shares_of_limits(Cost(read_bytes=20, float_macs=1, integer_macs=10), [0.5, 1, 1], readings)
    assert shares == pytest.approx({"memory_share": 0.5, "multiply_add_share": 0.2})


def test_a_depth_beyond_the_context_is_refused(hybrid):
    with pytest.raises(ConfigError, match="has 2048; lower --depth"):
        measure_speed(Config(model=hybrid), Grid([2048], [1], 8, 8, 1))


def test_work_agrees_with_the_count_of_torch(tmp_path):
    model = save_tiny(tmp_path)
    with FlopCounterMode(display=False) as counter:
        oracle_logprobs(model, random_tokens(1))
    work = step_work(open_program(Config(model=str(tmp_path)))[1], "f16", tokens=1, sequences=1, depth=0)
    assert work.float_macs == pytest.approx(counter.get_total_flops() / 2, rel=0.001)
    matrices = sum(each.nbytes for name, each in model.named_parameters() if each.ndim == 2 and "embed" not in name)
    assert work.read_bytes == pytest.approx(matrices, rel=0.001)


def test_more_sequences_read_more_experts_until_all_are_read(hybrid):
    program = open_program(Config(model=hybrid))[1]
    few, many, more = (step_work(program, "f16", tokens=n, sequences=1, depth=0).read_bytes for n in (1, 50, 100))
    assert many > 1.1 * few and more == pytest.approx(many, rel=0.02)
