"""The code that only a GPU runs, on fake tensors: where they lie, what is compiled, and how much memory they take."""

from unittest import mock

import numpy as np
import pytest
import torch

from stoker.backends import staged
from stoker.backends.runner import Batch, Chunk, Readout, Sampling
from stoker.backends.torch.device import Device
from stoker.config import Config
from stoker.llm.bundle import open_program
from stoker.planning.scratch import activation_bytes
from stoker.tools.bench.invented import QWEN_2B, QWEN_35B, miniature
from tests.backends.test_sampling import penalties
from tests.backends.torch.fake_gpus import fake_gpus
from tests.backends.torch.staging import placed, with_adapters
from tests.planning.machines import SHAPES

slow = pytest.mark.slow


def load(program, stages=None, arch=86, settings=(), **fields):
    stages = stages or [("cuda:0", "torch", len(program.layers()))]
    placement = placed(program, stages, **{"dtype": "bfloat16" if arch >= 80 else "float16"} | fields)
    return staged.load_staged(Config(model="fake", threads=1, **dict(settings)), program, placement)


def batch(runner, counts, position=0, wanted=None):
    """With every option of the sampler's."""
    tables = [[0] * runner.layout.pages(position + max(counts))] * len(runner.layout.reaches)
    chunks = [Chunk([1] * count, position, tables, 0, [(position + 1, 1)], adapter=0) for count in counts]
    changes = {3: 1.0}, penalties(1, 1, 1.1, [4], [5]), np.full(5, -1, np.int32)
    rows = np.cumsum(counts) - 1 if wanted is None else range(wanted)
    return Batch(chunks, [Readout(int(row), Sampling(1, 0, 0.9, 0.1, 0.5), 3, *changes) for row in rows])


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr(staged, "make_ready", lambda *_: None)


@pytest.mark.parametrize(
    ("family", "arch", "triton"),
    [
        ("nvfp4", 86, True),
        pytest.param("nvfp4", 70, True, marks=slow),
        pytest.param("nvfp4", 70, False, marks=slow),
        pytest.param("llama4_text", 86, True, marks=slow),
        pytest.param("adapters", 86, True, marks=slow),
    ],
)
def test_no_tensor_is_on_the_wrong_gpu(small, no_warm_up, tmp_path, family, arch, triton):
    if family == "nvfp4":
        program = miniature(QWEN_35B).program()
    elif family == "adapters":
        program = with_adapters(tmp_path)[1](open_program(Config(model=str(tmp_path)))[1])
    else:
        program = open_program(Config(model=str(small(family)[0])))[1]
    half = len(program.layers()) // 2
    with fake_gpus(arch, triton) as gpus:
        runner = load(program, [("cuda:0", "torch", half), ("cuda:1", "torch", half)], arch)
        for counts in ([70, 1], [1, 1, 1]):
            assert len(runner.step(batch(runner, counts, position=50))) == len(counts)
        runner.copy_slot(0, 0, 1)
        runner.shed_memory()
    assert set(gpus.launches) == ({0, 1} if triton else set())
    assert ("replay" in gpus.events) == triton


@pytest.mark.parametrize("triton", [True, False])
def test_a_misplaced_tensor_would_be_found(no_warm_up, monkeypatch, triton):
    def on_the_first(_, array, dtype=torch.float32):
        with torch.cuda.device(torch.device("cuda:0")):
            return torch.empty(array.shape, dtype=dtype, device="cuda:0")

    monkeypatch.setattr(Device, "constant", on_the_first)
    with fake_gpus(triton=triton), pytest.raises((AssertionError, RuntimeError), match=r"misplaced|same device"):
        runner = load(miniature(QWEN_2B).program(), [("cuda:0", "torch", 1), ("cuda:1", "torch", 3)])
        runner.step(batch(runner, [2]))


def test_a_short_step_is_one_replay_and_waits_only_for_its_results(no_warm_up):
    with fake_gpus() as gpus:
        runner = load(miniature(QWEN_35B).program(), [("cuda:1", "torch", 4)], settings={"draft": "ngram"})
        for counts, uploads in (([1, 1, 1], 2), ([5, 1], 2), ([40, 9], 3)):
            runner.step(batch(runner, counts))
            gpus.events.clear()
            runner.step(batch(runner, counts, position=100))
            assert gpus.events == ["upload", "replay", *["upload"] * uploads, "download", "download", "wait", "wait"]


@slow
@pytest.mark.parametrize("arch", [70, 86])
def test_nothing_is_compiled_or_captured_after_warm_up(arch):
    program, rng = QWEN_35B.having(num_hidden_layers=2, full_attention_interval=2).program(), np.random.default_rng(0)
    sizes = {"context": 65536, "pool_slots": (4, 4), "step_tokens": 2048, "sequences": 3}
    with fake_gpus(arch) as gpus:
        runner = load(program, arch=arch, settings={"draft": "ngram", "draft_tokens": 3}, **sizes)
        ready = set(gpus.specialisations), runner.stages[0].captures
        steps = [[1] * 3, [2, 1], [4] * 3, [9], [17, 1], [129, 1, 1], [300] * 3, [2047, 1]]
        for counts in steps:
            wanted = int(rng.integers(min(sum(counts), 30) + 1))
            runner.step(batch(runner, counts, int(rng.choice([0, 31, 700, 60001])), wanted))
    print(f"sm_{arch}: {len(ready[0])} specialisations, {ready[1]} graphs")
    assert (set(gpus.specialisations), runner.stages[0].captures) == ready


MODELS = {"35b": QWEN_35B, "2b": QWEN_2B, "32b": SHAPES["32b-q4"]}


@pytest.mark.parametrize(
    ("model", "tokens", "sequences", "arch", "kernels"),
    [
        ("35b", 2048, 1, 86, "triton"),
        pytest.param("35b", 8192, 64, 86, "triton", marks=slow),
        pytest.param("35b", 2048, 1, 70, "triton", marks=slow),
        pytest.param("35b", 2048, 1, 86, "reference", marks=slow),
        pytest.param("2b", 2048, 256, 86, "triton", marks=slow),
        pytest.param("32b", 2048, 16, 70, "triton", marks=slow),
        pytest.param("2b", 4096, 1, 70, "reference", marks=slow),
    ],
)
def test_the_predicted_activation_peak(no_warm_up, model, tokens, sequences, arch, kernels):
    """Every layer frees its activations, so a few stand for all."""
    program = MODELS[model].having(num_hidden_layers=3, full_attention_interval=2).program()
    sizes = {"context": program.context, "pool_slots": (4, 4), "step_tokens": tokens, "sequences": sequences}
    with fake_gpus(arch, kernels == "triton", experts_used=8) as gpus:
        runner = load(program, arch=arch, **sizes)
        loaded = gpus.held - runner.stages[0]._sampler._counts._table.nbytes
        if kernels == "triton":
            runner.stages[0].capture(runner.stages[0].graph_shapes[-1])
        runner.step(
            batch(runner, [tokens], position=20480 if kernels == "triton" else 1024, wanted=runner.stages[0].head_rows)
        )
    traced = gpus.peak - loaded + gpus.pool_peak
    predicted = activation_bytes(
        program, tokens, sequences, "bfloat16" if arch >= 80 else "float16", kernels, arch >= 80
    )
    print(f"predicted {predicted / 2**20:.0f} MiB, traced {traced / 2**20:.0f} MiB: {predicted / traced - 1:+.1%}")
    assert predicted == pytest.approx(traced, rel=0.15)


def test_a_spoilt_capture_is_ended_for_the_allocator_too(no_warm_up, monkeypatch, caplog):
    spoilt = mock.Mock(**{"capture_end.side_effect": RuntimeError("operation failed due to a previous error")})
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", ended := mock.Mock(), raising=False)
    with fake_gpus(), mock.patch.object(torch.cuda, "CUDAGraph", lambda: spoilt):
        runner = load(SHAPES["32b"].having(num_hidden_layers=1).program(), [("cuda:1", "torch", 1)])
        assert len(runner.step(batch(runner, [1]))) == 1
    ended.assert_called_once_with(1, spoilt.capture_begin.call_args.args[0])
    assert "could not be captured on cuda:1" in caplog.text
