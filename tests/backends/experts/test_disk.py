import itertools
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import stoker
from stoker.checkpoint.files import File, uncached_reads
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.system.files import read_at
from stoker.tools.bench.experts import measure_experts
from tests.backends.experts.rig import sizes_of
from tests.models.families import SMALL
from tests.support import GRANITE, ROOT
from tests.tiny import open_runner, random_tokens, run_alone, save_tiny


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save_tiny(folder, "mixtral", **SMALL["mixtral"] | {"num_hidden_layers": 4})
    return folder


def assert_identical_to_resident(model, **settings):
    sizes, tokens = sizes_of(model, **settings), random_tokens(40)
    expected = run_alone(open_runner(model, **settings)[1], tokens)
    for budget in (sizes.least_host_bytes, sizes.total_bytes - 1):
        runner = open_runner(model, expert_memory=budget, **settings)[1]
        for chunk_size in (40, 1):
            np.testing.assert_array_equal(run_alone(runner, tokens, chunk_size), expected)


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt_oss", {}), ("llama4_text", {}), ("qwen3_5_moe_text", {"moe_intermediate_size": 40})]
)
def test_output_is_identical(tmp_path, family, settings):
    save_tiny(tmp_path, family, **SMALL[family] | settings)
    assert_identical_to_resident(tmp_path)


def test_layers_of_different_sizes_share_the_pool(tmp_path, caplog):
    save_tiny(tmp_path, "mixtral", **SMALL["mixtral"], hidden_size=256, intermediate_size=256, num_attention_heads=4)
    assert len(set(sizes_of(tmp_path, quant="q4_k").blob_bytes)) == 2
    with caplog.at_level(logging.WARNING, "stoker"):
        assert_identical_to_resident(tmp_path, quant="q4_k")
    assert "quantised again, which is slow" in caplog.text


def test_too_small_a_budget_is_refused_with_the_minimum(mixtral):
    with pytest.raises(ConfigError, match="all 8 experts of a layer; give at least 2MiB"):
        open_runner(mixtral, expert_memory=sizes_of(mixtral).least_host_bytes - 1)


def test_a_dense_model_says_that_the_budget_does_nothing(tmp_path, caplog):
    save_tiny(tmp_path)
    open_runner(tmp_path, expert_memory=1 << 20)
    assert "no routed experts" in caplog.text


def test_a_failed_read_leaves_no_half_filled_slot(mixtral, monkeypatch):
    tokens, reads = random_tokens(20), itertools.count()
    runner = open_runner(mixtral, expert_memory=sizes_of(mixtral).total_bytes - 1)[1]
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="is truncated"):
        patch.setattr("stoker.checkpoint.files.read_at", lambda *given: read_at(*given) if next(reads) < 2 else 0)
        run_alone(runner, tokens)
    np.testing.assert_array_equal(run_alone(runner, tokens), run_alone(open_runner(mixtral)[1], tokens))


@pytest.mark.parametrize("direct", [True, False])
def test_uncached_reads_give_the_same_bytes(tmp_path, monkeypatch, direct):
    stored = np.random.default_rng(0).bytes(20_001)
    (tmp_path / "file").write_bytes(stored)
    if not direct:
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    file = File(tmp_path / "file")
    with uncached_reads():
        for offset, size in [(0, 4096), (1, 1), (4095, 8194), (8, 19_993), (20_001, 0)]:
            assert file.read(offset, size).tobytes() == stored[offset : offset + size]


def test_the_benchmark_counts_misses(mixtral):
    config = Config(model=str(mixtral), expert_memory=sizes_of(mixtral).total_bytes // 2)
    figures = measure_experts(config, ROOT / "README.md", prompt=32, tokens=32)
    assert (figures.slots, figures.experts) == (16, 32)
    assert 0 < figures.optimal_miss_rate < min(figures.miss_rate, figures.lru_miss_rate) < 1
    with pytest.raises(ConfigError, match="give an --expert-memory below"):
        measure_experts(Config(model=str(mixtral)), ROOT / "README.md", prompt=32, tokens=32)


_GENERATE = """
import sys, stoker
with stoker.LLM(sys.argv[1], expert_memory=int(sys.argv[2])) as llm:
    prompt = "The lighthouse keeper counted the steps every evening, and wrote the number down in a book. One night"
    print(llm.generate(prompt, max_tokens=24, temperature=0, logprobs=5).choices[0].logprobs)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_granite_with_two_fifths_of_its_experts():
    total = sizes_of(GRANITE).total_bytes
    (whole, whole_peak), (part, part_peak) = (
        subprocess.check_output([sys.executable, "-c", _GENERATE, GRANITE, str(budget)], text=True).splitlines()
        for budget in (total, total * 2 // 5)
    )
    print(f"\npeak resident memory: {int(whole_peak) >> 10} MiB, and {int(part_peak) >> 10} MiB at 40%")
    assert part == whole
    assert (int(whole_peak) - int(part_peak)) * 1024 > 0.57 * total


def test_a_file_that_is_overwritten_stops_the_engine(mixtral, tmp_path):
    folder = shutil.copytree(mixtral, tmp_path / "model")
    with stoker.LLM(folder, expert_memory=sizes_of(folder).least_host_bytes) as llm:
        llm.generate(random_tokens(20), max_tokens=2)
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
        with pytest.raises(stoker.EngineError, match="has changed since the model was loaded"):
            llm.generate(random_tokens(20, seed=1), max_tokens=2)
        assert not llm._model.engine.healthy
