"""Whole models on Triton's kernels: their results, and that the warm-up leaves nothing to compile."""

from unittest import mock

import numpy as np
import pytest
import torch

from stoker.backends import readying, staged
from stoker.backends.torch.reference import ReferenceKernels
from stoker.backends.torch.triton.kernels import TritonKernels
from stoker.graph.tiles import Card
from tests.backends.torch.staging import Traffic, open_staged
from tests.backends.torch.triton.launches import recorded_launches
from tests.models.families import SMALL
from tests.tiny import save_tiny

HYBRID = "qwen3_5_moe_text"
FEWER = {HYBRID: {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}}


def save(folder, family, **settings):
    save_tiny(folder, family, **SMALL[family] | FEWER.get(family, {}) | settings)


def logits(folder, kernels, dtype):
    with mock.patch.object(staged, "kernels_for", lambda *_: kernels), mock.patch.object(staged, "make_ready"):
        run = Traffic(open_staged(folder, dtype=dtype))
    return np.concatenate([run({0: 42, 1: 2}), run({0: 1, 1: 1})])


@pytest.mark.slow
def test_a_model_with_windows_and_sinks_gives_the_references_logits(interpreted, tmp_path):
    save(tmp_path, "gpt_oss", num_experts_per_tok=2, vocab_size=258)
    kernels = TritonKernels(torch.float32, Card(False))
    kernels.tensor_cores = True  # the interpreter's `tl.dot` is exact in fp32
    expected = logits(tmp_path, ReferenceKernels(torch.float32), "float32")
    np.testing.assert_allclose(interpreted(logits, tmp_path, kernels, "float32"), expected, atol=1e-4)


@pytest.mark.parametrize(("arch", "dtype"), [(75, "float16"), (86, "bfloat16")])
@pytest.mark.parametrize(("family", "step_tokens"), [(HYBRID, 400), ("gpt_oss", 100)])
def test_no_kernel_is_new_after_the_warm_up(tmp_path, monkeypatch, arch, dtype, family, step_tokens):
    save(tmp_path, family, hidden_size=1024)  # wide enough for products to be split
    monkeypatch.setattr(staged, "kernels_for", lambda _, dtype: TritonKernels(dtype, Card(arch >= 80)))
    monkeypatch.setattr(readying, "Verdict", lambda *_: mock.Mock(recall=set))  # there are no results to compare
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # so that tokens never drawn are valid
    random = np.random.default_rng(0)
    with recorded_launches(arch) as launches:
        settings = {"kv_cache_dtype": "f16"}
        runner = open_staged(tmp_path, settings=settings, dtype=dtype, step_tokens=step_tokens, sequences=20)
        warm, run = set(launches), Traffic(runner)
        for rows in (1, 2, 3, 8, 9, 15, 16, 17, 32, 33, 64, 65, 99, 128, 255, 256, 257, 272, 400):
            for sequences in {1, min(rows, 3), min(rows, 20)} if rows <= step_tokens else ():
                counts = random.multinomial(rows - sequences, random.dirichlet([0.3] * sequences)) + 1
                run = Traffic(runner) if rows > 99 else run
                chunks = [run.chunk(*each) for each in enumerate(counts.tolist())]
                list(runner.logits(chunks, sorted(random.permutation(rows)[: random.integers(1, rows + 1)].tolist())))
    assert {"_by_row", "_attend", "_fold", "_find_starts"} <= {name for name, _ in warm}
    assert set(launches) == warm
